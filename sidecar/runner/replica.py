"""All that the engine has on its device, and how it gives that back and takes it again."""

from collections.abc import Callable

import torch

from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.errors import EngineStateError
from sidecar.memory.budget import initial_pages
from sidecar.memory.device import empty_cache, free_bytes
from sidecar.memory.residency import CUDA_GRAPH, KV_CACHE, TAGS, WEIGHTS, Residency
from sidecar.models.decoder import Decoder
from sidecar.models.layout import decoder_layout
from sidecar.runner.runner import Runner
from sidecar.runner.setup import Setup
from sidecar.scheduler.pages import pages_for
from sidecar.weights.store import WeightStore


class Replica:
    """Make it on the thread that will run it: it gives that thread a CUDA stream of its own."""

    def __init__(
        self, config: EngineConfig, setup: Setup, load: Callable[[WeightStore], None]
    ) -> None:
        self._setup = setup
        self._stream = None
        if setup.device.type == "cuda":
            self._stream = torch.cuda.Stream(setup.device)
            torch.cuda.set_device(setup.device)
            torch.cuda.set_stream(self._stream)
        self.memory = Residency(setup.device, config.enable_memory_saver)
        try:
            self._start(config, load)
        except BaseException:
            self._synchronize()
            self.memory.release(TAGS)
            raise

    def require_ready(self) -> None:
        if released := self.memory.released:
            raise EngineStateError(
                f"memory is released ({', '.join(released)}); call resume_memory_occupation()"
            )
        if self.weights.invalid:
            raise EngineStateError(
                f"the weights are incomplete, after a release or a failed update. "
                f"{self.weights.name_invalid()}. Send them with update_weights_from_tensor()."
            )

    def release(self, tags: set[str]) -> None:
        self._synchronize()
        if not self.memory.keeps_addresses:
            self.runner.drop_graphs()
        if WEIGHTS in tags:
            self.weights.invalidate()
            self.weights.close_round()
        self.memory.release(tags)

    def resume(self, tags: set[str]) -> str | None:
        """Take all of `tags` back or none. Return a warning if the KV pool had to shrink."""
        # The graphs' memory is of no use without the KV pool, nor the pool without it.
        wanted = (tags | {CUDA_GRAPH} if KV_CACHE in tags else tags) & {*self.memory.released}
        if not wanted:
            return None
        empty_cache(self._setup.device)
        num_pages = self._pages_that_fit() if KV_CACHE in wanted else self.num_pages
        warning = None
        try:
            if WEIGHTS in wanted:
                self.memory.regions[WEIGHTS].resume()
            if num_pages < self.num_pages or self._is_runner_lost:
                warning = (
                    f"less memory is free than before, so the KV pool shrank from "
                    f"{self.num_pages * PAGE_SIZE} to {num_pages * PAGE_SIZE} tokens"
                )
                self._make_runner(num_pages)
            else:
                for tag in (KV_CACHE, CUDA_GRAPH):
                    if tag in wanted:
                        self.memory.regions[tag].resume()
                if KV_CACHE in wanted:
                    self.runner.sampler.reset()
            if not self.memory.released:
                self.runner.capture_graphs()
        except Exception as problem:
            self.release(wanted | {KV_CACHE, CUDA_GRAPH} if self._is_runner_lost else wanted)
            raise EngineStateError(
                f"could not resume, and is still released: {problem}"
            ) from problem
        self._synchronize()  # the trainer's stream writes the weights next
        return warning

    def close(self) -> None:
        self.runner.drop_graphs()
        self.release({*TAGS})

    def _start(self, config: EngineConfig, load: Callable[[WeightStore], None]) -> None:
        setup, layout = self._setup, decoder_layout(self._setup.spec)
        empty_cache(setup.device)
        self.weights = WeightStore(layout, setup.dtype, self.memory.new_region(WEIGHTS))
        load(self.weights)
        self._model = Decoder(setup.spec, self.weights.tensors, setup.ops(), setup.context_length)
        empty_cache(setup.device)
        num_pages = initial_pages(
            config,
            setup.footprint(),
            free=free_bytes(setup.device),
            weight_bytes=self.weights.slab.nbytes,
            num_parameters=layout.numel,
            context_pages=pages_for(setup.context_length),
            num_seats=setup.num_seats,
            is_cpu=setup.device.type == "cpu",
        )
        self._make_runner(num_pages)
        self.runner.capture_graphs()
        self._synchronize()

    def _make_runner(self, num_pages: int) -> None:
        self._is_runner_lost = True  # its regions are replaced before the new one exists
        regions = self.memory.new_region(KV_CACHE), self.memory.new_region(CUDA_GRAPH)
        self.runner = Runner(self._setup, self._model, num_pages, *regions)
        self.num_pages, self._is_runner_lost = num_pages, False

    def _pages_that_fit(self) -> int:
        """The trainer may have grown. Weights that are still released keep their room."""
        free = free_bytes(self._setup.device)
        if WEIGHTS in self.memory.released:
            free -= self.memory.regions[WEIGHTS].num_bytes
        footprint = self._setup.footprint()
        fitting = footprint.pages_that_fit(free)
        if fitting >= self.num_pages:
            return self.num_pages
        # Some slack, or a trainer that grows a little each step would cost a capture each step.
        return footprint.require_pages(fitting - fitting // 10, max(free, 0))

    def _synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()
