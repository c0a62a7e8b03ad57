import asyncio

import pytest

from tests.server.agents.scripted import ScriptedServer, make_model


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("agents"))


@pytest.fixture(scope="package")
def shared_server(tiny):
    with ScriptedServer(tiny) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.script.clear()
    return shared_server


@pytest.fixture(scope="package")
def client(shared_server):
    with shared_server.openai() as client:
        yield client


@pytest.fixture(scope="package")
def claude(shared_server):
    with shared_server.anthropic() as client:
        yield client


@pytest.fixture(scope="package")
def run():
    """On one event loop, as the Agents SDK keeps its connections from run to run."""
    with asyncio.Runner() as runner:
        yield runner.run
