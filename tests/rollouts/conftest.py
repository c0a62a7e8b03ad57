import functools
from contextlib import ExitStack

import pytest

import sidecar
from tests.lang.test_programs import TEMPLATE
from tests.server.threaded import ThreadedServer
from tests.tiny import SMALL, make_tiny, save_byte_tokenizer

ARGUMENTS = SMALL | {"custom_logit_processors": {"slow": "tests.rollouts.test_sampler:slow"}}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    tiny = make_tiny(tmp_path_factory.mktemp("policy"), "llama")
    save_byte_tokenizer(tiny.path, adds_bos=True)
    (tiny.path / "chat_template.jinja").write_text(TEMPLATE)
    return tiny


@pytest.fixture(scope="module")
def engines(policy):
    with ExitStack() as stack:

        @functools.cache
        def start(kind):
            if kind == "router":
                servers = [ThreadedServer(policy.path, **ARGUMENTS) for _ in range(2)]
                urls = [stack.enter_context(each).url for each in servers]
                return stack.enter_context(sidecar.Router(urls, random_seed=0))
            kinds = {"engine": sidecar.Engine, "client": ThreadedServer}
            return stack.enter_context(kinds[kind](policy.path, **ARGUMENTS))

        yield start


@pytest.fixture
def engine(engines, policy, request):
    """A shared engine, or by `indirect` a client or a router, with the policy's weights."""
    shared = engines(getattr(request, "param", "engine"))
    shared.update_weights_from_model(policy.model)
    return shared
