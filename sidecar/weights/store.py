"""The engine's copy of the weights, which updates overwrite in place."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import torch

from sidecar.errors import ConfigError, name_some
from sidecar.kernels.matrix import Matrix, Scheme, dequantize, quantize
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
    """

    def __init__(
        self, layout: Layout, dtype: torch.dtype, region: Region, scheme: Scheme | None = None
    ) -> None:
        self.dtype, self.device, self._scheme = dtype, region.device, scheme
        self.names = WeightNames(layout)
        self.num_writes, self.takes_batches = 0, not scheme
        self.shapes = layout.shapes
        self.tensors: dict[str, torch.Tensor] = {}
        self._scales: dict[str, torch.Tensor] = {}  # of those that are quantized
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
            if scheme and parameter.is_projection:
                self._scales |= _with_parts(parameter, next(views))
        for alias, name in layout.aliases.items():
            self.tensors[alias] = self.tensors[name]
        self._projections = {p.name: p.shape for p in layout.parameters if p.is_projection}
        self.invalid = set(self.names.parts)
        self.adapted: set[str] = set()  # the parts last sent by a model with a LoRA adapter
        self.mark_as_initial()

    @property
    def version(self) -> str:
        return self.versions.version

    def write(self, name: str, tensor: torch.Tensor) -> None:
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
        pairs = zip(self._held(name), self._encoded(name, tensor), strict=True)
        return is_valid and all(torch.equal(held, new.to(held)) for held, new in pairs)

    def first_rows(self, name: str, count: int) -> torch.Tensor:
        values, *scales = (each[:count] for each in self._held(name))
        return dequantize(values, scales[0], self._scheme) if scales and self._scheme else values

    def matrices(self) -> dict[str, Matrix]:
        """The layers' projections, by the names of their modules."""
        modules = {name: name.removesuffix(".weight") for name in self._projections}
        return {
            module: Matrix(
                self.tensors[name], self.tensors.get(f"{module}.bias"), self._scales.get(name),
                self._scheme,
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
        for name, shape in self._projections.items() if self._scheme else ():
            noise = torch.empty(shape, dtype=self.dtype, device=self.device)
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

    def _forms(self, parameter: Parameter) -> list[tuple[tuple[int, ...], torch.dtype]]:
        scheme = self._scheme
        if not (scheme and parameter.is_projection):
            return [(parameter.shape, torch.float32 if parameter.is_fp32 else self.dtype)]
        if parameter.shape[-1] % (group := scheme.group or 2 - scheme.quantizes_inputs):
            raise ConfigError(
                f"{parameter.name} has {parameter.shape[-1]} inputs, which make no whole groups of "
                f"{group}"
            )
        return [*zip(scheme.shapes(parameter.shape), (scheme.storage, torch.float32), strict=True)]

    def _held(self, name: str) -> list[torch.Tensor]:
        return [self.tensors[name], *([self._scales[name]] if name in self._scales else [])]

    def _encoded(self, name: str, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._scheme and name in self._scales:
            return quantize(tensor.to(self.device, self.dtype), self._scheme)
        return (tensor,)

    def _store(self, name: str, tensor: torch.Tensor) -> None:
        if name not in self._scales:
            self.tensors[name].copy_(tensor)
            return
        # Some rows at a time, as quantizing takes several times their memory.
        step = max(_QUANTIZED_AT_ONCE // tensor[0].numel(), 1)
        for *held, rows in zip(
            *(each.split(step) for each in (*self._held(name), tensor)), strict=True
        ):
            for target, source in zip(held, self._encoded(name, rows), strict=True):
                target.copy_(source)


def _with_parts(parameter: Parameter, whole: torch.Tensor) -> dict[str, torch.Tensor]:
    if len(parameter.parts) == 1 and not parameter.num_experts:
        return dict.fromkeys([parameter.name, *parameter.parts], whole)
    rows = whole.flatten(0, 1) if parameter.num_experts else whole
    pieces = rows.split([shape[0] for shape in parameter.parts.values()])
    return {parameter.name: whole, **dict(zip(parameter.parts, pieces, strict=True))}
