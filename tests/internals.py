"""The one place where tests reach past an engine's public methods."""


def backend_of(engine):
    """Of an engine in this process, or of a test's server whose worker is a thread."""
    return engine._backend


def core_of(engine):
    """The core's thread: `call` runs a function on it, and `borrow` parks it."""
    return backend_of(engine).core
