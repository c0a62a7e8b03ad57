"""Runs the engine's decoder over a tree of rollouts, part by part of the trainer's model."""

import math
from collections import ChainMap
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from sidecar.distributed.group import Ranks
from sidecar.errors import RequestError
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.ops import Ops
from sidecar.kernels.routing import Factors, plan_adapters
from sidecar.models.blocks.context import ResidualStream
from sidecar.models.decoder import Decoder
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.rope import rope_tables
from sidecar.runner.kv_scales import upload_scales
from sidecar.runner.transfer import upload
from sidecar.training import backends
from sidecar.training.checkpointing import LOGITS_AT_ONCE, choose_checkpointing
from sidecar.training.expert_load import ExpertLoad, balance_loss
from sidecar.training.hooks import Tensors, within
from sidecar.training.policy import Policy
from sidecar.training.precision import read_precision
from sidecar.training.prefix_tree import pack
from sidecar.training.rollouts import Sequence
from sidecar.training.token_sets import TokenSets
from sidecar.training.weights import KeptLayers, LoadedAdapter, PartWeights, Precision, Weights
from sidecar.weights.trainer.autocast_watch import autocast_dtype
from sidecar.weights.trainer.shards import submodules

MAX_TOKENS = 2**19  # of one pass, with shared ones counted once; the kernels' grids end there


class Scores(NamedTuple):
    """A row for each scored token of each sequence, end to end."""

    logprobs: torch.Tensor
    entropies: torch.Tensor | None
    hidden_states: torch.Tensor
    balance_loss: torch.Tensor | None


class TrainingPass:
    """One forward pass with gradients. With a sharded model, all ranks run one together."""

    def __init__(
        self,
        policy: Policy,
        sequences: list[Sequence],
        precision: Any,
        kept: KeptLayers | None = None,
        loaded: LoadedAdapter | None = None,
    ) -> None:
        """Passes may share `kept` for as long as the model and its precision do not change."""
        self._keeps = kept is not None and not policy.is_sharded
        self._kept, self._loaded = {} if kept is None else kept, loaded
        self._policy, self._spec, self._device = policy, policy.spec, policy.device
        self._sources = policy.spec.architecture.kv_sources
        self._tree = tree = pack([each.ids for each in sequences])
        if (size := len(tree.ids)) > MAX_TOKENS:
            raise RequestError(f"the rollouts have {size} tokens, and a call takes {MAX_TOKENS}")
        rows = [path[each.positions] for path, each in zip(tree.paths, sequences, strict=True)]
        arrays = {
            "ids": tree.ids,
            "positions": tree.positions,
            "slots": np.arange(size),
            "uses": np.bincount(np.concatenate(tree.paths)),
            "adapter_tiles": plan_adapters(np.zeros(size, int), size, 1, batch_invariant=True),
            # One more, so that the head also runs on a rank that has nothing to score.
            "rows": np.concatenate([*rows, [0]]),
            "targets": np.concatenate([*(each.targets for each in sequences), [0]]),
        }
        self._inputs = upload(arrays, self._device)
        self._quantization = read_precision(precision, self._spec, self._device)
        _, kv_dtype, scales = self._quantization
        self._kv_scales = upload_scales(scales, self._device) if kv_dtype else None
        self._sets = TokenSets.joined([*(each.sets for each in sequences), TokenSets.whole(1)])

    def run(
        self, temperature: float | np.ndarray, has_entropy: bool, has_balance_loss: bool = False
    ) -> Scores:
        """One temperature, or one for each scored token. As in the engine, 0 counts as 1."""
        count, is_one = len(self._sets.sizes) - 1, isinstance(temperature, Real)
        scales: Any = np.full(count, temperature, float) if is_one else temperature
        is_each = isinstance(scales, np.ndarray) and scales.shape == (count,)
        if not (is_each and np.all((scales >= 0) & (scales < math.inf))):
            raise RequestError(f"temperature must be a number of at least 0, not {temperature!r}")
        scales = np.append(scales, scales[-1] if count else 1.0)
        score = partial(self._score, np.where(scales, scales, 1.0), has_entropy)
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            whole = partial(self._whole, score, has_balance_loss)
            *columns, loads = within(self._policy.outer, self._device, whole)
        logprobs, entropies, hidden = (None if each is None else each[:-1] for each in columns)
        assert logprobs is not None and hidden is not None
        return Scores(logprobs, entropies, hidden, None if loads is None else balance_loss(loads))

    def _whole(self, score: Callable[..., Tensors], has_balance_loss: bool) -> Tensors:
        spec, kind = self._spec, self._device.type
        autocast = self._policy.autocast or autocast_dtype(kind)
        with torch.autocast(kind, enabled=False):
            embedded, *own_inputs = self._within(self._embeddings(), partial(self._embed, autocast))
            stream, loads = ResidualStream.of(embedded), None
            if has_balance_loss and spec.experts:
                loads = stream.total.new_zeros(2, spec.experts.count)
            state: Tensors = stream.total, stream.output, None, loads
            plan = choose_checkpointing(self._policy, len(embedded), embedded.itemsize)
            shared: dict[int, torch.Tensor | None] = {}  # keys and values, by their layer
            for index, own_input in enumerate(own_inputs):
                layer = partial(self._layer, index, index < plan.layers, plan.offloads)
                inputs = *state, own_input, shared.get(self._sources.get(index, index))
                name = f"{spec.root}.layers.{index}"
                *state, shared[index] = self._within([name], layer, *inputs)
            (hidden,) = self._within([spec.final_norm], self._hidden_states, *state[:3])
            return *self._within(["lm_head"], score, hidden), hidden, state[3]

    def _within(self, names: list[str], function: Callable[..., Tensors], *inputs: Any) -> Tensors:
        modules = [each for name in names for each in submodules(self._policy.part(name))]
        return within(modules, self._device, partial(function, *names), *inputs)

    def _embeddings(self) -> list[str]:
        spec, inputs = self._spec, self._spec.architecture.per_layer_inputs
        names = spec.architecture.embedding, *(inputs.modules if inputs else ())
        return [f"{spec.root}.{name}" for name in names]

    def _embed(self, autocast: torch.dtype | None, *names: str) -> Tensors:
        """Only here does the dtype show that FSDP gathers in, so this also sets up the rest."""
        embedding: Any = self._policy.part(names[0])
        embedding, spec = getattr(embedding, "base_layer", embedding), self._spec
        trainers = autocast or embedding.weight.dtype
        if spec.has_fp32_head and trainers == torch.float32:  # perhaps only as it is tied to that
            trainers = next(self._policy.part(spec.final_norm).parameters()).dtype
        dtype = self._policy.dtype or trainers
        self._precision = Precision(autocast, trainers, dtype, self._loaded)
        like, length = torch.empty(0, dtype=dtype, device=self._device), self._tree.positions.max()
        self._ropes = rope_tables(spec.text_config, spec.rope_dims, length + 1, like)
        kv_dtype = self._quantization.kv_dtype
        self._backend = backends.backend_for(self._tree, spec, dtype, self._device, kv_dtype)
        tensors = ChainMap(*(self._weights(name).read().tensors for name in names))
        decoder, ids = self._decoder(Weights({**tensors}, {}, {})), self._inputs["ids"]
        x = decoder.embed(ids)
        if (pad := embedding.padding_idx) is not None:  # whose row transformers does not train
            x = torch.where((spec.embedded_ids(ids) == pad)[:, None], x.detach(), x)
        stream, own_inputs = decoder.begin(x, self._batch({}))
        assert stream.output is not None
        return stream.output[0], *own_inputs

    def _layer(
        self, index: int, is_recomputed: bool, offloads: bool, name: str, *state: Any
    ) -> Tensors:
        kept = self._kept.pop(name, None)
        reader, quantized = kept or (self._weights(name), {})
        keeps = self._keeps and not is_recomputed  # or else memory is short
        if keeps:
            self._kept[name] = reader, quantized
        read = partial(reader.read, quantized if keeps else None)
        compute = partial(self._compute_layer, index, read)
        if not is_recomputed:
            return compute(*state)
        with torch.autograd.graph.save_on_cpu() if offloads else nullcontext():
            return _recomputed(compute, *state)

    def _compute_layer(self, index: int, read: Callable[[], Weights], *state: Any) -> Tensors:
        """Behind the new state come its keys and values, if a later layer reads them."""
        spec, weights, ops = self._spec, read(), self._backend.ops
        *_, sums, own_input, kv = state
        stream, load = ResidualStream(*state[:3]), ExpertLoad(sums, self._inputs["uses"], ops)
        blank = self._ropes[0].new_empty, len(stream.total), 1
        caches: list[Any] = [
            spec.blank_cache(place, *blank) if kv is None else spec.cache(place, kv)
            for place in spec.layer_caches[index]
        ]
        for at, place in enumerate(spec.layer_caches[index]):
            if self._kv_scales is not None and isinstance(caches[at], LayerCache):
                caches[at] = caches[at]._replace(scales=self._kv_scales[place])
        decoder = self._decoder(weights, ops._replace(mix_experts=load.mix_experts))
        batch = self._batch(weights.adapters)
        decoder.layer(index, stream, caches, self._ropes[index], batch, own_input)
        kept = caches[0].kv if index in self._sources.values() else None
        return stream.total, stream.output, stream.output_norm, load.sums, kept

    def _batch(self, adapters: dict[str, Factors]) -> ForwardBatch:
        inputs = self._inputs
        return ForwardBatch(
            inputs["positions"], inputs["slots"], (), self._backend.attend, adapters=adapters,
            adapter_tiles=inputs["adapter_tiles"],
        )  # fmt: skip

    def _hidden_states(self, name: str, *state: Any) -> Tensors:
        hidden = self._decoder(self._weights(name).read()).hidden_states(ResidualStream(*state))
        return (hidden.index_select(0, self._inputs["rows"]),)

    def _score(
        self, temperatures: np.ndarray, has_entropy: bool, name: str, hidden: torch.Tensor
    ) -> Tensors:
        """In blocks of rows. The backward pass computes the logits of all but the last again."""
        decoder = self._decoder(self._weights(name).read())

        def at(scale: float, logits: torch.Tensor, targets: torch.Tensor, sets: TokenSets) -> Any:
            logprobs, entropies = self._backend.score(logits, targets, scale, has_entropy)
            if len(sets.ids):
                logprobs = sets.renormalised(logprobs, logits, targets, scale)
            return logprobs, entropies

        def score(
            rows: torch.Tensor, targets: torch.Tensor, sets: TokenSets, scales: np.ndarray
        ) -> Tensors:
            logits, starts = decoder.logits(rows), np.flatnonzero(np.diff(scales, prepend=0))
            if len(starts) == 1:  # a split would copy the logits' gradient
                return at(float(scales[0]), logits, targets, sets)
            counts = np.diff(starts, append=len(scales)).tolist()
            runs = (each.split(counts) for each in (logits, targets, sets))
            return _joined([*map(at, scales[starts].tolist(), *runs)])

        size = max(LOGITS_AT_ONCE // self._spec.vocab_size, 1)
        targets = self._inputs["targets"].long().split(size)
        sets = self._sets.split([*map(len, targets)])
        scales = np.split(temperatures, range(size, len(temperatures), size))
        *blocks, last = zip(hidden.split(size), targets, sets, scales, strict=True)
        return _joined([*(_recomputed(score, *block) for block in blocks), score(*last)])

    def _weights(self, name: str) -> PartWeights:
        schemes, quantize = self._quantization.schemes, self._backend.quantize
        return PartWeights(self._policy, name, self._precision, schemes, quantize)

    def _decoder(self, weights: Weights, ops: Ops | None = None) -> Decoder:
        ops = ops or self._backend.ops
        return Decoder(self._spec, weights.tensors, weights.matrices, ops, self._ropes, Ranks())


def _joined(parts: list[Any]) -> Tensors:
    return tuple(None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True))


def _recomputed(function: Callable[..., Tensors], *inputs: Any) -> Tensors:
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
