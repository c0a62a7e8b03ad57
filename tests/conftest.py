import functools
import os
import signal
import threading
from contextlib import ExitStack, contextmanager

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Child processes and parallel workers fill the cores, and torch's threads spin while they wait.
os.environ["OMP_NUM_THREADS"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# The references run on the CPU, and by default a GPU's fp32 convolutions have only 10 bits.
torch.backends.cudnn.allow_tf32 = False

pytest.register_assert_rewrite("tests.tiny", "tests.training.answers")

import sidecar  # noqa: E402
from tests.memory.garbage import resumed_memory_is_nan  # noqa: E402, F401
from tests.tiny import SMALL, make_tiny, save_byte_tokenizer  # noqa: E402


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def tinies(tmp_path_factory):
    @functools.cache
    def get(family, **overrides):
        tiny = make_tiny(tmp_path_factory.mktemp(family), family, **overrides)
        save_byte_tokenizer(tiny.path)
        return tiny

    return get


@pytest.fixture
def tiny(tinies):
    return tinies("llama")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def ctrl_c():
    """Interrupts the main thread, also in a background job, which inherits the signal ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def sums_in_order(monkeypatch):
    """For Triton's interpreter. Unlike a GPU, BLAS sums the cells of a tile in different orders."""

    def matmul(a, b, dtype=None):
        return (a[:, :, None].astype(dtype) * b).cumsum(1, dtype)[:, -1]

    monkeypatch.setattr("numpy.matmul", matmul)


@pytest.fixture
def interpreted(monkeypatch):
    """The training pass takes its Triton kernels on the CPU."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    from sidecar.training import backends

    monkeypatch.setattr(backends, "backend_for", backends.triton_backend)


@pytest.fixture
def start_on_cpu():
    """Starts small engines, and shuts them down after the test."""
    engines = []

    def start(tiny, **arguments):
        engines.append(sidecar.Engine(getattr(tiny, "path", tiny), **SMALL | arguments))
        return engines[-1]

    yield start
    for engine in engines:
        engine.shutdown()


@pytest.fixture
def start(start_on_cpu, device):
    return functools.partial(start_on_cpu, device=device)


@pytest.fixture
def engine(start, tiny):
    return start(tiny)


@pytest.fixture
def cpu_engine(start_on_cpu, tiny):
    return start_on_cpu(tiny)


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
    from tests.server.threaded import ThreadedServer  # needs the server extra

    with starting(ThreadedServer) as start:
        yield start
