from contextlib import ExitStack, contextmanager

import pytest

import sidecar
from tests.server.threaded import ThreadedServer

SMALL = {"device": "cpu", "random_seed": 0, "max_total_tokens": 4096, "max_running_requests": 32}


@pytest.fixture(scope="session", autouse=True)
def one_thread_for_each_server():
    """Several servers share the cores with the tests, and torch's threads spin while they wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@contextmanager
def starting(kind):
    with ExitStack() as servers:
        yield lambda tiny, **arguments: servers.enter_context(
            kind(getattr(tiny, "path", tiny), **SMALL | arguments)
        )


@pytest.fixture
def serve():
    """Starts servers as processes, which takes seconds."""
    with starting(sidecar.Runtime) as start:
        yield start


@pytest.fixture
def serve_on_threads():
    with starting(ThreadedServer) as start:
        yield start
