"""The one place where tests reach past an engine's public methods."""

import sidecar


def backend_of(engine):
    """Of an engine in this process, or of a test's server whose worker is a thread."""
    if isinstance(engine, sidecar.Client):
        return engine.service.worker._process.worker.backend
    return engine._channel.backend


def core_of(engine):
    """The core's thread: `call` runs a function on it, and `borrow` parks it."""
    backend = backend_of(engine)
    return getattr(backend, "_backend", backend).core  # on a process group, rank 0 has it


def head_of(engine):
    return core_of(engine).call(lambda core: core.executor.draft_head)
