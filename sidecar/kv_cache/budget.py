"""Decides how many pages the KV pool gets, from the free memory and the engine's arguments."""

from dataclasses import dataclass

from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.errors import EngineStateError
from sidecar.memory.device import gib

# Gradients, Adam's two moments and master weights, all in fp32. They appear after we start.
_TRAINER_BYTES_PER_PARAMETER = 16
_DEFAULT_GPU_SHARE = 0.85  # of the rest, which leaves the trainer some activations too
_DEFAULT_CPU_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Footprint:
    """The bytes that one page takes, and those that the engine needs beside its pages."""

    page: int
    slots: int  # the sampler's and the recurrent layers' states, and a step's logits
    activations: int  # at the peak of a step

    def pages_that_fit(self, free: int) -> int:
        return (free - self.slots - self.activations) // self.page - 1  # one is scratch

    def require_pages(self, num_pages: int, free: int) -> int:
        if num_pages < 1:
            raise EngineStateError(
                f"not enough memory for kv_cache: {gib(free)} may be used, and a step needs "
                f"{gib(self.slots + self.activations)} beside it. Free memory, raise "
                "mem_fraction_static, or lower max_running_requests or chunked_prefill_size."
            )
        return num_pages


def initial_pages(
    config: EngineConfig,
    footprint: Footprint,
    *,
    free: int,
    weight_bytes: int,
    num_parameters: int,
    context_pages: int,
    useful_pages: int,
    is_cpu: bool,
) -> int:
    """The pool's size, when `free` bytes are left beside the engine's weights."""
    pages = footprint.pages_that_fit(free)
    if config.mem_fraction_static is not None:
        free = int(config.mem_fraction_static * (free + weight_bytes)) - weight_bytes
        pages = min(pages, (free - footprint.slots) // footprint.page)
    elif config.max_total_tokens is None:
        trainer_pages = _TRAINER_BYTES_PER_PARAMETER * num_parameters // footprint.page
        pages = int((pages - min(trainer_pages, pages // 2)) * _DEFAULT_GPU_SHARE)
        if is_cpu:
            pages = min(pages, max(_DEFAULT_CPU_BYTES // footprint.page, context_pages))
    if config.max_total_tokens is None:
        pages = min(pages, useful_pages)
    else:
        pages = min(pages, config.max_total_tokens // PAGE_SIZE)
    return footprint.require_pages(pages, max(free, 0))
