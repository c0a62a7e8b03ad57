"""A model's parameters as data: Hugging Face's names and shapes, and how they are fused."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Renames = tuple[tuple[str, str], ...]  # for `re.sub`, in order
NUMBERED_EXPERTS = (
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)


class Parameter(NamedTuple):
    """One of the engine's tensors: the checkpoint's `parts`, stacked along the first axis."""

    name: str
    parts: dict[str, tuple[int, ...]]
    is_projection: bool = False  # of a layer, so it may be quantized
    num_experts: int = 0  # if any, an axis in front tells them apart
    is_fp32: bool = False  # kept in fp32 whatever the engine's dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        rows = sum(shape[0] for shape in shapes)
        leading = (self.num_experts, rows // self.num_experts) if self.num_experts else (rows,)
        return *leading, *shapes[0][1:]


@dataclass(frozen=True)
class Layout:
    """All of a model's parameters, and the other names under which they may come."""

    parameters: list[Parameter]
    aliases: dict[str, str]  # a second name for a tied tensor
    backbone: str  # the submodule under the head
    unused: tuple[str, ...]  # how the names of other tasks' heads start
    renames: Renames = ()  # from the names in published checkpoints

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By fused name, by checkpoint name and by tied name."""
        shapes: dict[str, tuple[int, ...]] = {}
        for parameter in self.parameters:
            shapes |= {parameter.name: parameter.shape, **parameter.parts}
        return shapes | {alias: shapes[name] for alias, name in self.aliases.items()}

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Where each tensor would start if all that are not kept in fp32 lay end to end."""
        offsets, end = {}, 0
        for parameter in (each for each in self.parameters if not each.is_fp32):
            offsets[parameter.name] = end
            for part, shape in parameter.parts.items():
                offsets[part], end = end, end + math.prod(shape)
        return offsets | {new: offsets[old] for new, old in self.aliases.items() if old in offsets}

    @property
    def numel(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters)

    @property
    def most_update_bytes(self) -> int:
        """More than any update takes: each tensor twice, in float64, and room to spare."""
        return 2 * 8 * self.numel + 2**30


def plain(name: str, *shape: int) -> Parameter:
    return Parameter(name, {name: shape})


def linear(block: str, name: str, inputs: int, has_bias: bool, **outputs: int) -> list[Parameter]:
    return [
        Parameter(
            f"{block}.{name}.{kind}",
            {f"{block}.{part}.{kind}": (width, *rest) for part, width in outputs.items()},
            is_projection=kind == "weight",
        )
        for kind, rest in [("weight", (inputs,)), ("bias", ())][: 1 + has_bias]
    ]


def packed_experts(block: str, count: int, hidden: int, width: int) -> list[Parameter]:
    """Packed as transformers holds them. The parts are each expert's, as checkpoints have them."""
    fused = {
        "gate_up_proj": {"gate_proj": (width, hidden), "up_proj": (width, hidden)},
        "down_proj": {"down_proj": (hidden, width)},
    }
    return [
        Parameter(
            f"{block}.{name}",
            {f"{block}.{i}.{part}.weight": each[part] for i in range(count) for part in each},
            is_projection=True,
            num_experts=count,
        )
        for name, each in fused.items()
    ]


def transposed_experts(block: str, count: int, hidden: int, width: int) -> list[Parameter]:
    """gpt-oss's, as checkpoints and trainers have them. They are never quantized."""
    return [
        plain(f"{block}.gate_up_proj", count, hidden, 2 * width),
        plain(f"{block}.gate_up_proj_bias", count, 2 * width),
        plain(f"{block}.down_proj", count, width, hidden),
        plain(f"{block}.down_proj_bias", count, hidden),
    ]
