"""Runs a function on a thread with a large stack.

Python can only set that size for all of the process's new threads, so this asks the C library.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_ATTRIBUTE_WORDS = 16  # more than any platform's pthread_attr_t takes


def call_on_large_stack(stack_bytes: int, function: Callable[..., Any], *args: Any) -> Any:
    outcome: Future[Any] = Future()

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def run(_: int) -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as problem:
            outcome.set_exception(problem)

    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    attributes = (ctypes.c_uint64 * _ATTRIBUTE_WORDS)()
    _check(libc.pthread_attr_init(attributes))
    try:
        _check(libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack_bytes)))
        if error := libc.pthread_create(ctypes.byref(thread), attributes, run, None):
            thread.value = None
        _check(error)
    finally:
        if thread:  # after Ctrl-C too, since `run` must outlive the thread
            libc.pthread_join(thread, None)
        libc.pthread_attr_destroy(attributes)
    return outcome.result()


def _check(error: int) -> None:
    if error:
        raise OSError(error, f"cannot start a thread: {os.strerror(error)}")
