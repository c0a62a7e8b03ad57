"""The engine's copy of the weights, which updates overwrite in place."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from sidecar.errors import name_some
from sidecar.kernels.matrix import MXFP4, Matrix, Quantized, Scheme, dequantize, quantize
from sidecar.memory.region import Region
from sidecar.models.layout import Layout, Parameter
from sidecar.weights.names import WeightNames
from sidecar.weights.rounding import Rounding, copy_rounded
from sidecar.weights.versions import VersionTracker

_ALIGNMENT = 256  # bytes; matrix products are fastest from aligned addresses
_QUANTIZED_AT_ONCE = 2**27
_NORM = re.compile(r"(norm\w*|ln_\w+)\.weight$", re.IGNORECASE)


class WeightStore:
    """Holds all weights as views of one slab, and knows which of them have valid data.

    A part is a tensor as a checkpoint has it. `tensors` has parts, fused weights and tied names.
    `schemes` says which parameters are quantized, and how.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        region: Region,
        schemes: Mapping[str, Scheme] | None = None,
    ) -> None:
        self.dtype, self.device, schemes = dtype, region.device, schemes or {}
        packed = [each for each in layout.parameters if each.name in schemes]
        self._parameters = {name: each for each in packed for name in (each.name, *each.parts)}
        self.schemes = {name: schemes[each.name] for name, each in self._parameters.items()}
        self.is_frozen = any(each.form for each in schemes.values())  # we cannot quantize so
        self.names = WeightNames(layout)
        self.num_writes, self.takes_batches = 0, not schemes
        self.shapes = self._own_shapes = layout.shapes
        self.tensors: dict[str, torch.Tensor] = {}
        self._scales: dict[str, torch.Tensor] = {}  # of those that are quantized
        self._orders: dict[str, torch.Tensor] = {}
        forms = [form for each in layout.parameters for form in self._forms(each)]
        sizes = [math.prod(shape) * kind.itemsize for shape, kind in forms]
        padded = [(size + -size % _ALIGNMENT) // dtype.itemsize for size in sizes]
        self.slab = region.empty(sum(padded), dtype=dtype)
        views = (
            span.view(kind)[: math.prod(shape)].view(shape)
            for span, (shape, kind) in zip(self.slab.split(padded), forms, strict=True)
        )
        for parameter in layout.parameters:
            self.tensors |= _with_parts(parameter, next(views))
            if scheme := schemes.get(parameter.name):
                self._scales |= _with_parts(parameter, next(views))
                if scheme.is_reordered:
                    self._orders |= _shared_by_parts(parameter, next(views))
        for alias, name in layout.aliases.items():
            self.tensors[alias] = self.tensors[name]
        self._projections = [p for p in layout.parameters if p.is_projection or p.name in schemes]
        self.invalid = set(self.names.parts)
        self.adapted: set[str] = set()  # the parts last sent by a model with a LoRA adapter
        self.mark_as_initial()

    @property
    def version(self) -> str:
        return self.versions.version

    def can_hold(self, name: str, weight: Quantized) -> bool:
        """Whether it can be written as it is, with no value changed."""
        if not (ours := self.schemes.get(name)):
            return False
        theirs, shape = weight.scheme, self._upright(name, self.shapes[name])
        divides = theirs.group % ours.group == 0 if ours.group and theirs.group else False
        kinds = [(each.storage, each.form, each.is_reordered) for each in (ours, theirs)]
        fits = divides or ours.group == theirs.group
        return fits and kinds[0] == kinds[1] and weight.values.shape == shape

    def place_of_order(self, name: str) -> int:
        """It is the same for the parts that must share an order of their inputs."""
        return int(self._orders[name].storage_offset())

    def write(self, name: str, tensor: torch.Tensor | Quantized) -> None:
        self._write(self.names.parts_of[name], lambda: self._store(name, tensor))

    def write_all(self, tensors: Mapping[str, torch.Tensor], rounding: Rounding) -> None:
        """Round them straight into the slab, if it `takes_batches`. Tied ones are written once."""
        names = {self.names.parts_of[name]: name for name in tensors}
        index = rounding.first_index
        copies = ((self.tensors[n], tensors[n], index(n, tensors[n])) for n in names.values())
        self._write([part for parts in names for part in parts], lambda: copy_rounded(copies))

    def holds(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether writing `tensor` would change nothing."""
        is_valid = self.invalid.isdisjoint(self.names.parts_of[name])
        if name not in self.schemes:
            return is_valid and torch.equal(held := self.tensors[name], tensor.to(held))
        if not is_valid or tensor.shape != self._own_shapes[name]:
            return False
        if self.schemes[name].form:
            return torch.equal(self._dequantized(name, len(tensor)).to(tensor), tensor)
        return all(torch.equal(held, new) for held, new in self._encoded(name, tensor))

    def first_rows(self, name: str, count: int) -> torch.Tensor:
        return (
            self._dequantized(name, count) if name in self.schemes else self.tensors[name][:count]
        )

    def matrices(self) -> dict[str, Matrix]:
        """The layers' projections, by the names of their modules."""
        modules = {each.name: each.name.removesuffix(".weight") for each in self._projections}
        return {
            module: Matrix(
                self.tensors[name], self.tensors.get(f"{module}.bias"), self._scales.get(name),
                self.schemes.get(name), self._orders.get(name),
            )
            for name, module in modules.items()
        }  # fmt: skip

    def wait_for_writes(self) -> None:
        """Writes run on the caller's stream, and the engine reads on its own."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def invalidate(self, parts: list[str] | None = None) -> None:
        self.invalid.update(self.names.parts if parts is None else parts)

    def name_invalid(self) -> str:
        parts = self.names.parts
        names = name_some(part for part in parts if part in self.invalid)
        return f"{len(self.invalid)} of {len(parts)} tensors hold no valid data: {names}"

    def fill_randomly(self) -> None:
        generator = torch.Generator(self.device).manual_seed(0)
        self.slab.normal_(0, 0.02, generator=generator)
        for part in self.names.parts:
            if _NORM.search(part):
                self.tensors[part].fill_(1)
        for each in self.tensors.values():
            if each.dtype == torch.float32 != self.dtype:
                each.zero_()
        for name in (each.name for each in self._projections if each.name in self.schemes):
            if self.schemes[name].form:
                self._fill_with_codes(name, generator)
            else:
                noise = torch.empty(self._own_shapes[name], dtype=self.dtype, device=self.device)
                self._store(name, noise.normal_(0, 0.02, generator=generator))
        self.invalid.clear()

    def mark_as_initial(self) -> None:
        """Count versions from here, since loading the checkpoint is not an update."""
        self.versions = VersionTracker(self.names)

    def _write(self, parts: Sequence[str], copy: Callable[[], None]) -> None:
        self.versions.open()
        self.invalid.update(parts)
        self.num_writes += 1
        copy()
        self.invalid.difference_update(parts)

    def _upright(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A quantized weight's shape with its inputs last, as it is held."""
        return (shape[0], shape[2], shape[1]) if self._parameters[name].is_transposed else shape

    def _forms(self, parameter: Parameter) -> list[tuple[tuple[int, ...], torch.dtype]]:
        if not (scheme := self.schemes.get(parameter.name)):
            return [(parameter.shape, torch.float32 if parameter.is_fp32 else self.dtype)]
        shape = self._upright(parameter.name, parameter.shape)
        values, scales = scheme.shapes(shape)
        forms = [(values, scheme.storage), (scales, scheme.scales_dtype(self.dtype))]
        return forms + [((*shape[:-2], shape[-1]), torch.int32)] * scheme.is_reordered

    def _dequantized(self, name: str, count: int) -> torch.Tensor:
        values, order = self.tensors[name][:count], self._orders.get(name)
        if not count:
            return values.float()
        order = order[:count] if order is not None and order.ndim > 1 else order
        weight = dequantize(values, self._scales[name][:count], self.schemes[name], order)
        return weight.mT if self._parameters[name].is_transposed else weight

    def _encoded(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        """Pairs of what is held and what would be. Quantizing takes several times the memory."""
        scheme, parameter = self.schemes[name], self._parameters[name]
        tensor = tensor.mT if parameter.is_transposed else tensor
        held = (each.flatten(0, -2) for each in (self.tensors[name], self._scales[name], tensor))
        heights = [self._own_shapes[part][0] for part in self.names.parts_of[name]]
        if parameter.is_transposed:
            heights = [tensor.shape[1]] * len(tensor)
        if not any(height % scheme.block_rows for height in heights):  # no block spans two parts
            heights = [sum(heights)]
        step = max(_QUANTIZED_AT_ONCE // tensor.shape[-1] // scheme.block_rows, 1)
        for part in zip(*(each.split(heights) for each in held), strict=True):
            pieces = (each.split(step * scheme.block_rows) for each in part)
            for *targets, rows in zip(*pieces, strict=True):
                made = _quantized(rows.to(self.device, self.dtype), scheme)
                yield from zip(targets, made, strict=True)

    def _store(self, name: str, tensor: torch.Tensor | Quantized) -> None:
        if isinstance(tensor, Quantized):
            scheme, values, scales, order = tensor.regrouped(self.schemes[name])
            self.tensors[name].copy_(scheme.pack(values))
            self._scales[name].copy_(scales)
            if order is not None:
                self._orders[name].copy_(order)
        elif name in self.schemes:
            for held, new in self._encoded(name, tensor):
                held.copy_(new)
        else:
            self.tensors[name].copy_(tensor)

    def _fill_with_codes(self, name: str, generator: torch.Generator) -> None:
        scheme, scales = self.schemes[name], self._scales[name]
        self.tensors[name].view(torch.uint8).random_(generator=generator)
        scales.fill_(120 if scheme.form == MXFP4 else 0.04)
        if scheme.scales_per_group == 2:
            step, zero = (0.004, 8) if scheme.has_nibbles else (0.0003, 0)
            scales[..., ::2], scales[..., 1::2] = step, zero
        if (order := self._orders.get(name)) is not None:
            order.copy_(torch.arange(order.shape[-1]))


def _quantized(rows: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    if not rows.is_cuda:
        return quantize(rows, scheme)
    from sidecar.kernels.quantize import quantize_weight

    return quantize_weight(rows.contiguous(), scheme)


def _shared_by_parts(parameter: Parameter, order: torch.Tensor) -> dict[str, torch.Tensor]:
    """The parts of one matrix, or of one expert's, read the same inputs in the same order."""
    rows = order.view(-1, order.shape[-1])
    each = len(parameter.parts) // len(rows)
    return {part: rows[i // each] for i, part in enumerate(parameter.parts)} | {
        parameter.name: order
    }


def _with_parts(parameter: Parameter, whole: torch.Tensor) -> dict[str, torch.Tensor]:
    if len(parameter.parts) == 1 and not parameter.num_experts:
        return dict.fromkeys([parameter.name, *parameter.parts], whole)
    rows = whole.flatten(0, 1) if parameter.num_experts else whole
    pieces = rows.split([shape[0] for shape in parameter.parts.values()])
    return {parameter.name: whole, **dict(zip(parameter.parts, pieces, strict=True))}
