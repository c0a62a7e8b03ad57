"""Everything that one rank of the engine keeps on its device."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from sidecar.config import PAGE_SIZE, EngineConfig
from sidecar.distributed import orders
from sidecar.errors import EngineStateError
from sidecar.kv_cache.budget import Footprint, initial_pages
from sidecar.kv_cache.growth import PoolGrowth
from sidecar.kv_cache.page_pool import pages_for
from sidecar.memory.device import empty_cache, free_bytes
from sidecar.memory.residency import CUDA_GRAPH, KV_CACHE, TAGS, WEIGHTS, Residency
from sidecar.models.encoder import Encoder, EncoderSpec
from sidecar.models.unpaged import UnpagedSpec
from sidecar.models.unpaged_trial import TriedDecoder, tried_decoder
from sidecar.protocol.replies import PrecisionInfo
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.group_decoder import GroupDecoder
from sidecar.runner.loaded_model import LoadedModel
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.reference_decoder import ReferenceDecoder
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.runner import BaseRunner, Runner
from sidecar.runner.scorers import DecoderScorer, EncoderScorer
from sidecar.runner.unpaged_runner import UnpagedRunner
from sidecar.scheduler.request import Request
from sidecar.weights.backup import HostBackup
from sidecar.weights.lora.bank import AdapterBank, LoraLimits
from sidecar.weights.sharded_store import ShardedStore
from sidecar.weights.store import WeightStore


class Executor:
    """Owns one rank's weights, KV cache and runner, and releases and resumes their memory.

    Make it on the thread that will run it: it gives that thread a CUDA stream of its own.
    """

    def __init__(
        self,
        config: EngineConfig,
        resolved: ResolvedConfig,
        load: Callable[[WeightStore], None],
        make_drafting_runner: Callable[..., Runner] | None = None,
    ) -> None:
        self._make_drafting_runner = make_drafting_runner
        self.resolved, self._ranks = resolved, resolved.ranks
        self.num_pages, self.is_runner_lost = 0, False
        self._stream = None
        self._backup: HostBackup | None = None
        self.draft_head: DraftHead | None = None
        self.adapters: AdapterBank | None = None
        self._loaded: LoadedModel | None = None  # a decoder over our pages
        self.unpaged: TriedDecoder | None = None
        self._num_writes_seen: int | None = None
        if resolved.device.type == "cuda":
            self._stream = torch.cuda.Stream(resolved.device)
            torch.cuda.set_device(resolved.device)
            torch.cuda.set_stream(self._stream)
        self.memory = Residency(resolved.device, config.enable_memory_saver)
        try:
            self._start(config, load)
        except BaseException:
            self._synchronize()
            self.memory.release(TAGS)
            if self.draft_head:
                self.draft_head.backup.close()
            raise

    @property
    def precision(self) -> PrecisionInfo:
        """That of the last step."""
        return self._loaded.precision if self._loaded else self.resolved.precision.info

    def current_precision(self) -> PrecisionInfo:
        """Without the scales of KV, while they have yet to be measured for new weights."""
        is_stale = self._num_writes_seen != self.weights.num_writes
        return self.resolved.precision.info if is_stale else self.precision

    def require_resident(self) -> None:
        self._ranks.require_alive()
        if released := self.memory.released:
            then = ", and send the weights again" if self.weights.invalid else ""
            raise EngineStateError(
                f"memory is released ({', '.join(released)}); call resume_memory_occupation(){then}"
            )

    def require_ready(self) -> None:
        self.require_resident()
        if self.weights.invalid:
            raise EngineStateError(
                f"the weights are incomplete, after a release or a failed update. "
                f"{self.weights.name_invalid()}. Send them with update_weights_from_tensor()."
            )
        if left_out := (versions := self.weights.versions).left_out():
            raise EngineStateError(
                f"weight version {versions.version} {versions.describe(left_out)}. Send them too, "
                "or send the others again with partial=True. If threads generate while an update "
                "takes several calls, put those between begin_weight_update() and "
                "end_weight_update()."
            )

    def catch_up_with_weights(self) -> bool:
        """Redo what depends on the weights, if they changed. Return whether all KV is now void."""
        if not (self._loaded or self.unpaged) or self._num_writes_seen == self.weights.num_writes:
            return False
        self.require_ready()
        is_void = bool(self.unpaged) or self.refresh()
        if self.draft_head and self.draft_head.tables:
            self.draft_head.tables.gather()
        self._num_writes_seen = self.weights.num_writes
        return is_void

    def refresh(self) -> bool:
        assert self._loaded
        with self._ranks.in_step():
            self._ranks.tell(orders.Refresh())
            is_rescaled = self._loaded.refresh()
            return any(self._ranks.together(lambda: is_rescaled))

    def make_bank(self, limits: LoraLimits) -> None:
        """Allocate room for adapters, in place of an empty bank. The runner must be made anew."""
        if WEIGHTS in self.memory.released:
            raise EngineStateError('resume "weights" first, as the adapters need new memory')
        self._ranks.tell(orders.MakeBank(limits))
        banks: list[AdapterBank] = []  # kept only if all ranks have one
        self._ranks.together(lambda: banks.append(self._new_bank(limits)))
        assert self._loaded
        self.adapters = self._loaded.adapters = banks[0]
        self.is_runner_lost = True

    def collect_routes(self, request: Request, pages: np.ndarray) -> None:
        assert self._decoder.routes
        self._decoder.routes.collect(request, pages)

    def release(self, tags: set[str]) -> None:
        with self._ranks.in_step():
            self._ranks.tell(orders.Release(tags))
            self._ranks.together(lambda: self._release(tags))

    def _release(self, tags: set[str]) -> None:
        if WEIGHTS in tags and WEIGHTS not in self.memory.released:
            if self.draft_head:
                self.draft_head.back_up()
            if self._backup:
                self._backup.save()
            else:
                self.weights.invalidate()
                self.weights.versions.close()
        self._give_back(tags)

    def resume(self, tags: set[str]) -> str | None:
        """Take all of `tags` back or none. Return a warning if the KV pool had to shrink."""
        # The graphs' memory is of no use without the KV pool, nor the pool without it.
        wanted = (tags | {CUDA_GRAPH} if KV_CACHE in tags else tags) & {*self.memory.released}
        if not wanted:
            return None
        self._ranks.tell(orders.Resume(tags))
        empty_cache(self.resolved.device)
        num_pages = had = self.num_pages
        if KV_CACHE in wanted:
            num_pages = min(self._ranks.together(self._pages_that_fit))
        is_remade = num_pages < had or self.is_runner_lost
        try:
            self._ranks.together(lambda: self._take_back(wanted, num_pages if is_remade else None))
            self._capture_graphs()
        except Exception as problem:
            # Alike on all ranks, wherever each had got to.
            self.num_pages, self.is_runner_lost = had, is_remade
            self._give_back(wanted | {KV_CACHE, CUDA_GRAPH} if is_remade else wanted)
            raise EngineStateError(
                f"could not resume, and is still released: {problem}"
            ) from problem
        self._ranks.together(self._synchronize)  # the trainer's stream writes the weights next
        if num_pages == had:
            return None
        return (
            f"less memory is free than before, so the KV pool shrank from {had * PAGE_SIZE} to "
            f"{num_pages * PAGE_SIZE} tokens"
        )

    def close(self) -> None:
        self._give_back({*TAGS}, keeps_graphs=False)
        if self._backup:
            self._backup.close()
        if self.draft_head:
            self.draft_head.backup.close()
        self._ranks.close()

    def _take_back(self, tags: set[str], new_num_pages: int | None) -> None:
        if WEIGHTS in tags:
            self.memory.regions[WEIGHTS].resume()
            if self._backup:
                self._backup.restore()
            if self.adapters:
                self.adapters.restore()
            if self.draft_head:
                self.draft_head.backup.restore()
                if self.draft_head.tables:  # which no backup has
                    self._num_writes_seen = None
        if new_num_pages:
            return self._make_runner(new_num_pages)
        for tag in (KV_CACHE, CUDA_GRAPH):
            if tag in tags:
                self.memory.regions[tag].resume()
        if KV_CACHE in tags:
            self.growth.resume()
            self.runner.reset()

    def _give_back(self, tags: set[str], keeps_graphs: bool = True) -> None:
        self._synchronize()
        if not (keeps_graphs and self.memory.keeps_addresses):
            self.runner.drop_graphs()
        if self._loaded and self._loaded.features:
            self._loaded.features.forget()
        if KV_CACHE in tags:
            self.runner.forget()
        self.memory.release(tags)

    def _capture_graphs(self) -> None:
        if not self.memory.released:
            with self._ranks.in_step():
                self.runner.capture_graphs()

    def _start(self, config: EngineConfig, load: Callable[[WeightStore], None]) -> None:
        resolved, spec, layout = self.resolved, self.resolved.own_spec, self.resolved.spec.layout
        empty_cache(resolved.device)
        region, schemes = self.memory.new_region(WEIGHTS), resolved.precision.schemes
        self.weights = (
            ShardedStore(resolved.sharding, resolved.dtype, region, schemes, self._ranks)
            if resolved.sharding
            else WeightStore(layout, resolved.dtype, region, schemes)
        )
        if resolved.lora:
            self.adapters = self._new_bank(resolved.lora)
        load(self.weights)
        if isinstance(spec, EncoderSpec):
            encoder = Encoder(spec, self.weights.tensors)
            self.runner: BaseRunner = EncoderScorer(encoder, resolved.device)
        elif isinstance(spec, UnpagedSpec):
            self.unpaged = tried_decoder(spec, self.weights.tensors)
        else:
            self._loaded = LoadedModel(resolved, self.weights, self.adapters)
            if resolved.speculation and resolved.speculation.head:
                self.draft_head = DraftHead(resolved, region, self._loaded.model, self.weights)
        self._ranks.tell(orders.FinishLoading())  # until now, the others wait without a timeout
        empty_cache(resolved.device)
        num_pages = initial_pages(
            config,
            self._footprint(),
            free=free_bytes(resolved.device),
            weight_bytes=max(region.num_bytes, self.weights.slab.nbytes),
            num_parameters=layout.numel // self._ranks.size,
            context_pages=pages_for(resolved.context_length),
            useful_pages=resolved.useful_pages,
            is_cpu=resolved.device.type == "cpu",
        )
        self._make_runner(min(self._ranks.together(lambda: num_pages)))
        self._capture_graphs()
        self._synchronize()
        if config.enable_weights_cpu_backup:
            self._backup = HostBackup(self.weights.slab, "enable_weights_cpu_backup")

    def _new_bank(self, limits: LoraLimits) -> AdapterBank:
        resolved, region = self.resolved, self.memory.regions[WEIGHTS]
        return AdapterBank(resolved.spec.layout, limits, resolved.dtype, region, resolved.sharding)

    def _make_runner(self, num_pages: int) -> None:
        regions = self.memory.new_region(KV_CACHE), self.memory.new_region(CUDA_GRAPH)
        resolved, loaded = self.resolved, self._loaded
        if loaded:
            is_one_by_one = resolved.is_deterministic and resolved.backend == "torch_native"
            kind = ReferenceDecoder if is_one_by_one else PagedDecoder
            kind = GroupDecoder if resolved.attention_groups > 1 else kind
            decoder = self._decoder = kind(loaded, num_pages, *regions)
            if self.draft_head:
                self.draft_head.attach(decoder, num_pages, *regions)
            if self._make_drafting_runner:
                self.runner = self._make_drafting_runner(self.draft_head, decoder, *regions)
            elif resolved.generates:
                self.runner = Runner(decoder, *regions)
            else:
                self.runner = DecoderScorer(decoder)
        elif self.unpaged:
            self.runner = UnpagedRunner(self.unpaged.decoder, resolved, *regions)
        self.num_pages, self.is_runner_lost = num_pages, False
        grows = self.memory.keeps_addresses and loaded and resolved.lets_pool_grow
        first_pages = 2 * pages_for(resolved.chunk_tokens) + resolved.max_rows
        spare_bytes = resolved.footprint().activations // 2  # without the allowance for fragments
        self.growth = PoolGrowth(
            regions[0], num_pages, first_pages if grows else num_pages, spare_bytes
        )

    def _footprint(self) -> Footprint:
        footprint = self.resolved.footprint()
        if not (model := self.unpaged):
            return footprint
        slots = footprint.slots + self.resolved.num_req_slots * model.bytes_per_sequence
        return replace(footprint, page=max(PAGE_SIZE * model.bytes_per_token, 1), slots=slots)

    def _pages_that_fit(self) -> int:
        """The pool's size after a resume. Weights that are still released keep their room."""
        free = free_bytes(self.resolved.device)
        if WEIGHTS in self.memory.released:
            free -= self.memory.regions[WEIGHTS].num_bytes
        footprint = self._footprint()
        fitting = footprint.pages_that_fit(free)
        if fitting >= self.num_pages:
            return self.num_pages
        # Some slack, or a trainer that grows a little each step would cost a capture each step.
        return footprint.require_pages(fitting - fitting // 10, max(free, 0))

    def _synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()
