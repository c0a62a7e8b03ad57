"""Times work that a GPU may still be doing."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch


def timed(action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = now()
    result = action(*arguments)
    return now() - started, result


def now() -> float:
    """The time, once the GPU has done all its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()
