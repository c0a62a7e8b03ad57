"""Tensor parallelism: which shard of each weight a rank holds, at load, update and for LoRA."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from sidecar.errors import ConfigError
from sidecar.models.layout import Layout, Parameter, Section


class ShardSpec(NamedTuple):
    """The slices of one tensor that a rank holds."""

    axis: int
    spans: list[tuple[int, int]]  # starts and lengths, which the rank holds end to end


def vocabulary_span(vocab_size: int, rank: int, size: int) -> tuple[int, int]:
    """Where it does not divide, the last spans overlap, so that all are equally long."""
    length = -(-vocab_size // size)
    return min(rank * length, vocab_size - length), length


class Sharding:
    """One rank's shards. `whole` is the model's layout, and `own` has this rank's shapes.

    With several `attention_groups`, the weights named in `attention` are split within each.
    """

    def __init__(
        self,
        whole: Layout,
        rank: int,
        size: int,
        attention_groups: int = 1,
        attention: Collection[str] = (),
    ) -> None:
        self.whole, self._rank, self.size = whole, rank, size
        self.attention_groups, self._attention = attention_groups, attention
        self.attention_group = rank * attention_groups // size
        self.specs: dict[str, ShardSpec] = {}
        self.own = replace(whole, parameters=[*map(self._split, whole.parameters)])
        self.specs |= {alias: self.specs[name] for alias, name in whole.aliases.items()}

    def shard(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name not in self.specs:
            return tensor
        axis, spans = self.specs[name]
        pieces = [tensor.narrow(axis, *span) for span in spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)

    def _split(self, parameter: Parameter) -> Parameter:
        if not (cut := parameter.cut):
            return parameter
        own, spans, offset, axis, sections = {}, [], 0, cut.axis, iter(cut.sections)
        size = self.size // (self.attention_groups if parameter.name in self._attention else 1)
        for part, shape in parameter.parts.items():
            if cut.is_vocabulary:
                held = [vocabulary_span(shape[axis], self._rank, self.size)]
            else:
                held = [*self._spans(part, shape[axis], sections, size)]
            self.specs[part] = ShardSpec(axis, held)
            own[part] = (*shape[:axis], sum(length for _, length in held), *shape[axis + 1 :])
            spans += [(offset + start, length) for start, length in held]
            offset += shape[axis]
        if parameter.num_experts:  # each is sharded as the first is
            spans, axis = spans[: len(spans) // parameter.num_experts], axis + 1
        self.specs[parameter.name] = ShardSpec(axis, spans)
        return parameter._replace(parts=own)

    def _spans(
        self, part: str, end: int, sections: Iterator[Section], size: int
    ) -> Iterator[tuple[int, int]]:
        """Takes as many of `sections` as the part has."""
        start, rank = 0, self._rank % size
        while start < end:
            length, units, repeats = next(sections, Section(end, end))
            pieces = min(size, units) if repeats else size
            if units % pieces:
                raise ConfigError(f"tp_size={self.size} does not divide the width {end} of {part}")
            yield start + rank * pieces // size * (length // pieces), length // pieces
            start += length
