"""Runs a decoder's forward pass on a batch, over paged KV."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.distributed import orders
from sidecar.kernels.cache import LayerCache, StateCache
from sidecar.kernels.routing import plan_adapters
from sidecar.kv_cache.layout import Recurrent
from sidecar.kv_cache.page_pool import SCRATCH_PAGE, pages_for
from sidecar.kv_cache.state_storage import StateStorage, plan_states
from sidecar.kv_cache.storage import KVStorage, copy_along
from sidecar.memory.region import Region
from sidecar.models.drafts.model import DraftModel
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.spec import DecoderShape, ModelSpec
from sidecar.runner.attention.backend import AttentionBackend, ByKVShape, Plan
from sidecar.runner.attention.torch_backend import TorchAttention
from sidecar.runner.graphs import MAX_PREFILL_ROWS, decode_rows_beside_prefill
from sidecar.runner.image_features import image_spans, last_keys, rope_positions
from sidecar.runner.loaded_model import LoadedModel
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.slot_tables import HiddenStates, RoutedExperts
from sidecar.runner.transfer import Arrays, Inputs, pad, to_device, upload
from sidecar.scheduler.batch import Batch


class PagedDecoder:
    """Joins a model to its KV storage and attention backend, and makes its inputs from batches."""

    def __init__(
        self, loaded: LoadedModel, num_pages: int, kv_region: Region, graph_region: Region
    ) -> None:
        self.resolved = resolved = loaded.resolved
        self.model, spec, dtype = loaded.model, loaded.model.spec, resolved.precision.kv_dtype
        self._device, self._loaded = resolved.device, loaded
        assert resolved.cache_layout
        self.storage = KVStorage(resolved.cache_layout, num_pages, dtype, kv_region)
        self._recurrent = None
        if layers := spec.recurrent_specs:
            self._recurrent = StateStorage(layers, resolved.num_states, resolved.dtype, kv_region)
        self._caches = [*self._layer_caches()]
        self.attention = _make_backend(resolved, spec, graph_region).plan
        self.routes = None
        if resolved.records_routes and isinstance(spec, ModelSpec):
            of_all_groups = (num_pages + 1) * resolved.attention_groups - 1
            self.routes = RoutedExperts(spec, of_all_groups, kv_region)
        self.states = None
        self.draft_model: DraftModel | None = None  # which says what `states` keeps
        if resolved.speculation and (head := resolved.speculation.head):
            self.states = HiddenStates(head.hidden_size, resolved.dtype, num_pages, kv_region)
        self._tables = [each.table for each in (self.routes, self.states) if each]  # [page, slot]

    def prepare(self, batch: Batch) -> None:
        """Add what the requests bring beside their tokens, and send it to the other ranks."""
        features = self._loaded.features
        if features and features.has_rope_positions:
            batch.extras["rope_positions"] = rope_positions(batch, batch.token_places()[0])
        if bank := self._loaded.adapters:
            slots = np.array([each.adapter_slot for each in batch.owners])
            if bank.trainer_slot is not None:
                slots[:] = bank.trainer_slot
            batch.extras["adapter_slots"] = slots
        if not batch.is_decode_only and (batch.embedded_spans or any(image_spans(batch))):
            batch.extras["has_embeddings"] = np.ones(1)
            if features and any(features.sees_ahead):
                batch.extras["last_keys"] = last_keys(batch, features.sees_ahead)
        if self.states:
            self.states.overwrite(batch)
        if self.resolved.ranks.size > 1:
            self.resolved.ranks.tell(orders.Step(batch.pack()))
        self.ready_caches(batch)

    def ready_caches(self, batch: Batch) -> None:
        self._copy_states(batch.state_loads)
        if batch.page_moves.size:
            self.storage.map_pages(to_device(batch.page_moves.astype(np.int32), self._device))

    def prefill(
        self, batch: Batch, extra: Arrays, last_tokens: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, Inputs]:
        """Run a batch that has prefill rows. Its decode rows find their input in `last_tokens`.

        Return the tokens' hidden states, and their positions and `extra` on the device.
        """
        plan = self.plan(batch)
        inputs = upload({**extra, **plan.arrays}, self._device)
        embedded = self.embed(inputs, last_tokens)
        for first, rows in batch.embedded_spans:
            embedded[first : first + len(rows)] = to_device(rows, self._device)
        if self._loaded.features:
            embedded = self._loaded.features.fill_in(embedded, batch)
        if "has_embeddings" in batch.extras:
            self.resolved.ranks.broadcast(embedded)
        hidden = self.forward(embedded, plan, inputs)
        self.copy_pages(batch)
        return hidden, inputs

    def embed(self, inputs: Inputs, last_tokens: torch.Tensor | None) -> torch.Tensor:
        """The tokens of a batch that has prefill rows. A decode row's is -1 until now."""
        if last_tokens is not None and (req_slots := inputs.get("decode_slots")) is not None:
            sampled = self.resolved.ranks.broadcast(last_tokens.index_select(0, req_slots))
            ids = inputs["token_ids"][: len(sampled)]
            torch.where(ids < 0, sampled, ids, out=ids)
        return self.model.embed(inputs["token_ids"])

    def plan(self, batch: Batch, graph_tokens: int | None = None) -> Plan:
        """The forward pass's arrays and attention."""
        arrays, attend = self.attention(batch, graph_tokens)
        return Plan({**self.token_arrays(batch, graph_tokens), **arrays}, attend)

    def token_arrays(self, batch: Batch, graph_tokens: int | None) -> dict[str, np.ndarray]:
        """A graph's padding writes to the scratch page."""
        positions, slots = batch.token_places()
        size = graph_tokens or len(slots)
        arrays = {
            "positions": pad(positions, size, 0),
            "slots": pad(slots, size, SCRATCH_PAGE * PAGE_SIZE),
        }
        most_rows = size
        if not batch.is_decode_only:
            count = batch.num_decode_rows
            arrays["token_ids"] = pad(np.append(np.full(count, -1), batch.token_ids), size, 0)
            if room := decode_rows_beside_prefill(
                batch, graph_tokens, self.resolved.max_mixed_rows
            ):
                arrays["decode_slots"] = pad(batch.req_slots[:count], room, 0)
            most_rows = room + MAX_PREFILL_ROWS
        if self._loaded.features and self._loaded.features.has_rope_positions:
            turned = arrays["rope_positions"] = np.zeros((size, 3), np.int32)
            turned[: len(positions)] = batch.extras.get("rope_positions", 0)
        if bank := self._loaded.adapters:
            row_slots = batch.extras.get("adapter_slots", np.zeros(0, np.int64))
            token_slots = row_slots.repeat(batch.query_lens[: len(row_slots)])
            arrays["adapter_tiles"] = plan_adapters(
                token_slots, size, bank.limits.num_slots, self.resolved.is_deterministic
            )
        if self._recurrent:
            rows = batch.state_rows
            arrays["state_rows"] = plan_states(rows, most_rows if graph_tokens else len(rows))
        return arrays

    def copy_pages(self, batch: Batch) -> None:
        self._copy_states(batch.state_saves)
        if batch.block_copies.size:
            self.copy_kv(batch.block_copies)
            if self._tables:
                copy_along(0, self._tables, to_device(batch.block_copies.copy(), self._device))

    def copy_kv(self, copies: np.ndarray) -> None:
        self.storage.copy_blocks(to_device(copies.copy(), self._device))

    def forward(self, embedded: torch.Tensor, plan: Plan, inputs: Inputs) -> torch.Tensor:
        batch = self.forward_batch(plan, inputs)
        if not (self.states and self.draft_model):
            return self.model.forward(embedded, batch)
        hidden, states = self.draft_model.read_target(self.model.forward, embedded, batch)
        self.states.table.flatten(0, 1)[inputs["slots"]] = states
        return hidden

    def forward_batch(self, plan: Plan, inputs: Inputs) -> ForwardBatch:
        bank = self._loaded.adapters
        return ForwardBatch(
            inputs["positions"], inputs["slots"], self._caches, partial(plan.attend, inputs),
            inputs.get("rope_positions"), self.routes.table.flatten(0, 1) if self.routes else None,
            bank.factors if bank else {}, inputs.get("adapter_tiles"), inputs.get("state_rows"),
        )  # fmt: skip

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return self.model.logits(hidden, out)

    def _layer_caches(self) -> Iterator[LayerCache | StateCache]:
        spec, scales, maps = self.model.spec, self._loaded.kv_scales, self.storage.page_maps
        kvs = iter(self.storage.layers)
        states = iter(self._recurrent.layers if self._recurrent else ())
        for layer, kind in enumerate(spec.cache_specs):
            if isinstance(kind, Recurrent):
                yield StateCache(*next(states))
            else:
                yield spec.cache(layer, next(kvs))._replace(
                    scales=None if scales is None else scales[layer],
                    page_map=None if maps is None else maps[layer],
                )

    def _copy_states(self, copies: np.ndarray) -> None:
        if self._recurrent and copies.size:
            self._recurrent.copy(to_device(copies.copy(), self._device))


def _make_backend(resolved: ResolvedConfig, spec: DecoderShape, region: Region) -> AttentionBackend:
    """Triton and FlashInfer are optional, so they are imported only when chosen."""
    if resolved.backend == "triton":
        from sidecar.runner.attention.triton_backend import BatchInvariantAttention, TritonAttention

        kind = BatchInvariantAttention if resolved.is_deterministic else TritonAttention
        settings = (
            resolved.dtype,
            resolved.precision.kv_dtype,
            resolved.device,
            resolved.max_mixed_rows,
        )
        backends: dict[tuple[int, ...], AttentionBackend] = {
            (heads, dim): kind(replace(spec, num_kv_heads=heads, head_dim=dim), *settings)
            for heads, dim in spec.kv_shapes
        }
        return ByKVShape(backends) if len(backends) != 1 else backends.popitem()[1]
    if resolved.backend == "flashinfer" and isinstance(spec, ModelSpec):
        from sidecar.runner.attention.flashinfer_backend import FlashInferAttention

        max_rows, max_pages = max(resolved.max_graph_rows, 1), pages_for(resolved.context_length)
        return FlashInferAttention(spec, resolved.dtype, region, max_rows, max_pages)
    return TorchAttention()
