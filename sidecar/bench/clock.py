"""Times work that a GPU may still be doing."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch


def timed(action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    _wait_for_gpu()
    started = perf_counter()
    result = action(*arguments)
    _wait_for_gpu()
    return perf_counter() - started, result


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
