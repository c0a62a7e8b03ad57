"""The floor of a run: the least time that a device's bandwidth and compute allow."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from sidecar.bench.clock import timed
from sidecar.kv_cache.layout import Recurrent, stored_shape
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.experts import Experts
from sidecar.models.blocks.latent_attention import LatentAttention
from sidecar.models.families.table import DECODER_FAMILIES
from sidecar.protocol.parsing import parse_engine_config
from sidecar.runner.precision import weight_scheme

PRECISIONS = ("quantization", "torchao_config", "kv_cache_dtype")


@dataclass(frozen=True)
class ModelShape:
    """How many weights, operations and bytes of KV a token costs in a model."""

    layer_weights: int  # in the matrices that every token takes, in all layers
    expert_weights: int  # in one expert
    routes: int  # the experts that a token takes, in all layers
    head_weights: int
    attention_flop: int  # for one query and one key, in all layers
    kv_bytes: int  # for one token
    itemsize: int
    layer_itemsize: float
    layer_flop: int  # for one weight and one token; 8-bit products count half

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype, engine_args: Mapping[str, Any]) -> Self:
        architecture, hidden = DECODER_FAMILIES[config.model_type](config), config.hidden_size
        parameters = [each for x in architecture.layers for each in x.parameters("", hidden)]
        weights = sum(math.prod(each.shape) for each in parameters if len(each.shape) == 2)
        flop = sum(4 * x.heads * x.head_dim for x in architecture.blocks(Attention))
        for x in architecture.blocks(LatentAttention):
            flop += 2 * x.heads * (x.plain_dim + x.rope_dim + x.value_dim)
        caches = [each for x in architecture.layers for each in x.cache_specs]
        shapes = (stored_shape(x, 1, 1) for x in caches if not isinstance(x, Recurrent))
        cached, experts = sum(map(math.prod, shapes)), architecture.blocks(Experts)
        precisions = {key: engine_args.get(key) for key in PRECISIONS}
        given = parse_engine_config({"model_path": "unread"} | precisions)
        scheme = weight_scheme(given)
        return cls(
            layer_weights=weights,
            expert_weights=experts[0].weights_of_each if experts else 0,
            routes=sum(each.choices for each in experts),
            head_weights=config.vocab_size * hidden,
            attention_flop=flop,
            kv_bytes=cached * (dtype.itemsize if given.kv_cache_dtype == "auto" else 1),
            itemsize=dtype.itemsize,
            layer_itemsize=(0.5 if scheme.has_nibbles else 1) if scheme else dtype.itemsize,
            layer_flop=1 if scheme and scheme.quantizes_inputs else 2,
        )

    def weight_bytes(self, num_experts: Any) -> Any:
        layers = self.layer_weights + self.expert_weights * num_experts
        return layers * self.layer_itemsize + self.head_weights * self.itemsize


@dataclass(frozen=True)
class Roofline:
    """Gives the floor of a workload, for one model on one device."""

    shape: ModelShape
    bytes_per_s: float
    flop_per_s: float

    def seconds(
        self,
        prompts: Sequence[list[int]],
        lengths: Sequence[int],
        experts: np.ndarray | None = None,
    ) -> float:
        """The floor for answers of these lengths, all begun at once, at one token a step.

        A prefix that several prompts share is computed once, and read once a step. `experts` is
        how many each decode step reads. Without it, all tokens are taken to choose the same ones.
        """
        # With the longest answers first, those still running at any step are the first few.
        order = np.argsort(lengths)[::-1]
        sizes = np.array([len(prompts[index]) for index in order], float)
        unshared = _new_tokens([prompts[index] for index in order])
        ends = np.array(lengths)[order]

        shape = self.shape
        layer_flop = shape.layer_flop * (shape.layer_weights + shape.routes * shape.expert_weights)
        per_token = layer_flop + shape.attention_flop * (sizes - unshared / 2)
        prefill = self._bound(shape.weight_bytes(shape.routes), (unshared * per_token).sum())

        steps = np.arange(1, ends[0])
        running = np.searchsorted(-ends, -steps)
        stored = unshared.cumsum()[running - 1] + running * steps
        attended = sizes.cumsum()[running - 1] + running * steps
        decode = self._bound(
            shape.weight_bytes(shape.routes if experts is None else experts)
            + shape.kv_bytes * stored,
            (layer_flop + 2.0 * shape.head_weights) * running + shape.attention_flop * attended,
        )
        return float(prefill + decode.sum())

    def alone(self, prompt_tokens: int, length: int) -> float:
        return self.seconds([[0] * prompt_tokens], [length], None)

    def staggered(
        self,
        prompts: Sequence[list[int]],
        lengths: Sequence[int],
        arrivals: np.ndarray,
        experts: np.ndarray | None = None,
    ) -> float:
        """The floor with arrival times: that of all at once, or of the last to end on its own."""
        each = zip(prompts, lengths, arrivals, strict=True)
        last = max(arrival + self.alone(len(prompt), length) for prompt, length, arrival in each)
        return max(self.seconds(prompts, lengths, experts), float(last))

    def _bound(self, num_bytes: Any, flop: Any) -> Any:
        return np.maximum(num_bytes / self.bytes_per_s, flop / self.flop_per_s)


def _new_tokens(prompts: list[list[int]]) -> np.ndarray:
    """For each prompt, how much of it lies beyond what it shares with those before it."""
    tree: dict[tuple[int, int], int] = {}
    totals = [0]
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = tree.setdefault((node, token), len(tree))
        totals.append(len(tree))
    return np.diff(totals).astype(float)


def measure_bytes_per_s(device: torch.device) -> float:
    """Time a copy far larger than any cache. Each byte is read and written."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device)


def measure_flop_per_s(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 1024
    left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2 * size**3 / _best_seconds(lambda: torch.mm(left, right.T, out=product), device)


def _best_seconds(action: Callable[[], Any], device: torch.device) -> float:
    # On a GPU, several in a row hide the launch, and more rounds let the clocks rise.
    rounds, in_a_row = (20, 4) if device.type == "cuda" else (4, 1)
    times = [timed(lambda: [action() for _ in range(in_a_row)])[0] for _ in range(rounds)]
    return min(times) / in_a_row
