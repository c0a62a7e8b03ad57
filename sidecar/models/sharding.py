"""Tensor parallelism: which shard of each weight a rank holds, at load, update and for LoRA."""

from dataclasses import replace
from typing import NamedTuple

import torch

from sidecar.errors import ConfigError
from sidecar.models.layout import Parameter
from sidecar.models.spec import HEAD, ModelSpec

OUTPUTS, INPUTS = 0, 1
# By the name of its module, the axis along which a tensor is split. All else is kept whole. Experts
# are split as dense layers are, so each rank has the same work however tokens are routed.
_AXES = {
    "embed_tokens": OUTPUTS, "lm_head": OUTPUTS,
    "q_proj": OUTPUTS, "k_proj": OUTPUTS, "v_proj": OUTPUTS, "o_proj": INPUTS,
    "gate_proj": OUTPUTS, "up_proj": OUTPUTS, "down_proj": INPUTS,
    "in_proj_qkvz": OUTPUTS, "in_proj_qkv": OUTPUTS, "in_proj_z": OUTPUTS, "in_proj_ba": OUTPUTS,
    "in_proj_b": OUTPUTS, "in_proj_a": OUTPUTS, "conv1d": OUTPUTS, "linear_attn": OUTPUTS,
    "out_proj": INPUTS, "q_b_proj": OUTPUTS, "kv_b_proj": OUTPUTS,
}  # fmt: skip
# By its own name, for the tensors that no module of their own holds.
_OWN_AXES = {"sinks": 0, "gate_up_proj": 2, "gate_up_proj_bias": 1, "down_proj": 1}


class ShardSpec(NamedTuple):
    """The slices of one tensor that a rank holds."""

    axis: int
    spans: list[tuple[int, int]]  # starts and lengths, which the rank holds end to end


def vocabulary_span(vocab_size: int, rank: int, size: int) -> tuple[int, int]:
    """Where it does not divide, the last spans overlap, so that all are equally long."""
    length = -(-vocab_size // size)
    return min(rank * length, vocab_size - length), length


class Sharding:
    """One rank's shards. `whole` is the model's layout, and `own` has this rank's shapes."""

    def __init__(self, spec: ModelSpec, rank: int, size: int) -> None:
        if spec.num_heads % size or (spec.num_kv_heads % size and size % spec.num_kv_heads):
            raise ConfigError(
                f"tp_size={size} must divide the model's {spec.num_heads} query heads, and divide "
                f"its {spec.num_kv_heads} KV heads or be a multiple of them"
            )
        if (recurrence := spec.traits.recurrence) and recurrence.key_heads % size:
            raise ConfigError(
                f"tp_size={size} must divide the recurrent layers' {recurrence.key_heads} key heads"
            )
        self._spec, self._rank, self.size = spec, rank, size
        self.whole, self.specs = spec.layout, dict[str, ShardSpec]()
        own = [self._split(parameter) for parameter in self.whole.parameters]
        self.own = replace(self.whole, parameters=own)
        self.specs |= {alias: self.specs[name] for alias, name in self.whole.aliases.items()}

    def shard(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self.specs:
            return tensor
        axis, spans = self.specs[name]
        pieces = [tensor.narrow(axis, *span) for span in spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)

    def _split(self, parameter: Parameter) -> Parameter:
        own, spans, offset = {}, [], 0
        for part, shape in parameter.parts.items():
            is_decoders = part == HEAD or part.startswith(f"{self._spec.root}.")
            *_, module, name = ["", *part.split(".")]
            axis = _OWN_AXES.get(name, _AXES.get(module)) if is_decoders else None
            if axis is None or axis >= len(shape):
                return parameter
            self.specs[part] = ShardSpec(axis, held := self._spans(part, shape[axis]))
            own[part] = (*shape[:axis], sum(length for _, length in held), *shape[axis + 1 :])
            spans += [(offset + start, length) for start, length in held]
            offset += shape[axis]
        assert axis is not None
        if parameter.num_experts:  # each is sharded as the first is
            spans, axis = spans[: len(spans) // parameter.num_experts], axis + 1
        self.specs[parameter.name] = ShardSpec(axis, spans)
        return parameter._replace(parts=own)

    def _spans(self, part: str, length: int) -> list[tuple[int, int]]:
        recurrence = self._spec.traits.recurrence
        if not (recurrence and part.split(".")[-2] in ("in_proj_qkv", "conv1d")):
            return [self._span(part, length)]
        spans = [self._span(part, width) for width in recurrence.widths]  # q, k and v, end to end
        return [(sum(recurrence.widths[:i]) + start, n) for i, (start, n) in enumerate(spans)]

    def _span(self, part: str, length: int) -> tuple[int, int]:
        if part in (HEAD, self._spec.embedding):
            return vocabulary_span(length, self._rank, self.size)
        pieces = self.size
        if part.split(".")[-2] in ("k_proj", "v_proj"):  # too few heads are held by several ranks
            pieces = min(pieces, self._spec.num_kv_heads)
        if length % (pieces * (2 if ".gate_up_proj" in part else 1)):  # whose columns pair up
            raise ConfigError(f"tp_size={self.size} does not divide the width {length} of {part}")
        return self._rank * pieces // self.size * (length // pieces), length // pieces
