"""A model's parameters as data: Hugging Face's names and shapes, and how they fuse and split."""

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
OUTPUTS, INPUTS = 0, 1


class Section(NamedTuple):
    """A stretch of a tensor's axis, of which each tensor-parallel rank holds an equal share."""

    length: int
    units: int  # such as heads, which stay whole
    repeats: bool = False  # whether several ranks hold one unit, if there are too few


class Cut(NamedTuple):
    """Along which axis of its parts a tensor is split. By default each part is one section."""

    axis: int
    sections: tuple[Section, ...] = ()
    is_vocabulary: bool = False  # which need not divide


BY_OUTPUTS, BY_INPUTS, BY_TOKENS = Cut(OUTPUTS), Cut(INPUTS), Cut(OUTPUTS, is_vocabulary=True)


class Parameter(NamedTuple):
    """One of the engine's tensors: the checkpoint's `parts`, stacked along the first axis."""

    name: str
    parts: dict[str, tuple[int, ...]]
    is_projection: bool = False  # of a layer, so it may be quantized
    num_experts: int = 0  # if any, an axis in front tells them apart
    is_fp32: bool = False  # kept in fp32 whatever the engine's dtype
    cut: Cut | None = None  # or else each rank holds it whole
    is_transposed: bool = False  # `[expert, input, output]`, which only a checkpoint quantizes

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        if not shapes[0]:  # a single number
            return ()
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
    fused_modules: tuple[str, ...] = ()  # such as "qkv_proj", if the model fuses it as we do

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


def plain(name: str, *shape: int, cut: Cut | None = None, is_fp32: bool = False) -> Parameter:
    return Parameter(name, {name: shape}, is_fp32=is_fp32, cut=cut)


def linear(
    block: str, name: str, inputs: int, has_bias: bool, cut: Cut | None = None, /, **outputs: int
) -> list[Parameter]:
    """A matrix with its bias. `outputs` has the width of each of its parts."""
    return [
        Parameter(
            f"{block}.{name}.{kind}",
            {f"{block}.{part}.{kind}": (width, *rest) for part, width in outputs.items()},
            is_projection=kind == "weight",
            cut=cut if rest or cut != BY_INPUTS else None,
        )
        for kind, rest in [("weight", (inputs,)), ("bias", ())][: 1 + has_bias]
    ]


def dense(name: str, inputs: int, outputs: int, has_bias: bool, cut: Cut | None) -> list[Parameter]:
    """`linear`, in one part."""
    block, _, own = name.rpartition(".")
    return linear(block, own, inputs, has_bias, cut, **{own: outputs})


def packed_experts(
    block: str, count: int, hidden: int, width: int, is_gated: bool = True
) -> list[Parameter]:
    """Packed as transformers holds them. The parts are each expert's, as checkpoints have them.

    Experts are split as dense layers are, so each rank has the same work however tokens are routed.
    """

    def packed(name: str, kinds: list[str], shape: tuple[int, int], cut: Cut) -> Parameter:
        parts = (f"{block}.{i}.{kind}_proj.weight" for i in range(count) for kind in kinds)
        return Parameter(f"{block}.{name}_proj", dict.fromkeys(parts, shape), True, count, cut=cut)

    kinds = ["gate", "up"] if is_gated else ["up"]
    return [
        packed("_".join(kinds), kinds, (width, hidden), BY_OUTPUTS),
        packed("down", ["down"], (hidden, width), BY_INPUTS),
    ]


def transposed_experts(block: str, count: int, hidden: int, width: int) -> list[Parameter]:
    """gpt-oss's, as checkpoints and trainers have them."""
    pairs = (Section(2 * width, width),)
    gate_up = plain(f"{block}.gate_up_proj", count, hidden, 2 * width, cut=Cut(2, pairs))
    down = plain(f"{block}.down_proj", count, width, hidden, cut=Cut(1))
    return [
        gate_up._replace(is_transposed=True),
        plain(f"{block}.gate_up_proj_bias", count, 2 * width, cut=Cut(1, pairs)),
        down._replace(is_transposed=True),
        plain(f"{block}.down_proj_bias", count, hidden),
    ]
