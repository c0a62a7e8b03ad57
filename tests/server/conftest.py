import pytest

import sidecar

SMALL = {"device": "cpu", "random_seed": 0, "max_total_tokens": 4096, "max_running_requests": 32}


@pytest.fixture(scope="session", autouse=True)
def one_thread_for_each_server():
    """Several servers share the cores with the tests, and torch's threads spin while they wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture
def serve():
    """Starts servers, and ends them after the test. A start takes seconds."""
    runtimes = []

    def start(tiny, **arguments):
        runtimes.append(sidecar.Runtime(getattr(tiny, "path", tiny), **SMALL | arguments))
        return runtimes[-1]

    yield start
    for runtime in runtimes:
        runtime.shutdown()
