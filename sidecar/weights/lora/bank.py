"""The device memory of the loaded LoRA adapters."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import safetensors.torch
import torch

from sidecar.errors import ConfigError, RequestError, WeightUpdateError, suggest
from sidecar.kernels.routing import Factors
from sidecar.memory.region import Region
from sidecar.models.hf_config import Spec
from sidecar.models.layout import INPUTS, Layout, Parameter
from sidecar.models.sharding import Sharding
from sidecar.models.spec import ModelSpec
from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.lora.unmerged import DOWN, UP, named_factors
from sidecar.weights.named_tensors import not_finite

_DownUp = tuple[torch.Tensor, torch.Tensor]
FusedLora = dict[str, _DownUp]  # by module, as one slot of its `Factors` holds them
TRAINER_ADAPTER = ""  # the name of the one that came with the trainer's model; all requests use it
MAX_RANK = 256


class LoraLimits(NamedTuple):
    """How many adapters a bank has room for, and of which kind."""

    num_slots: int
    max_rank: int
    targets: Collection[str]  # such as "q_proj"; all if empty
    sum_dtype: str  # see `Factors`
    casts_factors: bool = False  # as a trainer in mixed precision does; PEFT keeps them in fp32


class _LoadedAdapter(NamedTuple):
    slot: int
    source: str
    fused: FusedLora


class AdapterBank:
    """Gives each adapter a slot in buffers that never move, and keeps a copy on the host."""

    def __init__(
        self,
        layout: Layout,
        limits: LoraLimits,
        dtype: torch.dtype,
        region: Region,
        sharding: Sharding | None,
    ) -> None:
        self.limits, self._dtype, self._region = limits, dtype, region
        self._rank = padded_rank(limits.max_rank)
        self._loaded: dict[str, _LoadedAdapter] = {}
        self._targets = _targets(layout, limits.targets)
        self._sharding, self._weight_shapes = sharding, layout.shapes
        own = _targets(sharding.own, limits.targets) if sharding else self._targets
        shapes = [shape for each in own for shape in self._shapes(each)]
        sizes = [limits.num_slots * math.prod(shape) for shape in shapes]
        spans = zip(region.empty(sum(sizes), dtype=dtype).split(sizes), shapes, strict=True)
        views = (span.view(-1, *shape) for span, shape in spans)
        self.factors = {
            each.name.removesuffix(".weight"): Factors(
                next(views), next(views), tuple(shape[0] for shape in each.parts.values()),
                getattr(torch, limits.sum_dtype),
            )
            for each in own
        }  # fmt: skip

    @property
    def sources(self) -> dict[str, str]:
        return {name: each.source for name, each in self._loaded.items() if name != TRAINER_ADAPTER}

    @property
    def trainer_slot(self) -> int | None:
        return self._loaded[TRAINER_ADAPTER].slot if TRAINER_ADAPTER in self._loaded else None

    def has_room_for(self, pairs: Mapping[str, LoraPair]) -> bool:
        names = _names(self._targets)
        return self.limits.sum_dtype == _sum_dtype(pairs) and all(
            name in names and len(pair.down) <= self.limits.max_rank for name, pair in pairs.items()
        )

    def slot_of(self, name: str) -> int:
        if name not in self._loaded:
            raise RequestError(
                f"no LoRA adapter is loaded as {name!r:.80}{suggest(name, self._loaded)}",
                "lora_path",
            )
        return self._loaded[name].slot

    def fuse(self, pairs: Mapping[str, LoraPair]) -> FusedLora:
        """Check an adapter, and lay it out on the host as a slot holds it. It changes nothing."""
        factors, fused, left = self._rounded(pairs), {}, {*pairs}
        for parameter in self._targets:
            down, up = map(next(iter(factors.values())).new_zeros, self._shapes(parameter))
            end = 0
            for index, (part, (width, _)) in enumerate(parameter.parts.items()):
                rows = slice(end, end := end + width)
                if (name := parameter.name if parameter.name in pairs else part) in pairs:
                    own_down, own_up = factors[name + DOWN], factors[name + UP]
                    down.narrow(0, index * self._rank, len(own_down)).copy_(own_down)
                    up[rows, : len(own_down)] = own_up if name == part else own_up[rows]
                    left.discard(name)
            fused[parameter.name.removesuffix(".weight")] = down, up
        if left:
            raise WeightUpdateError(
                f"{min(left)} takes no adapter: only the attention and MLP projections of the "
                "language model do, as far as lora_target_modules names them"
            )
        return on_host(fused)

    def put(self, name: str, source: str, fused: FusedLora) -> None:
        taken = {each.slot for other, each in self._loaded.items() if other != name}
        if len(taken) == self.limits.num_slots:
            raise WeightUpdateError(
                f"{len(taken)} adapters are loaded, which is max_loras_per_batch; unload one"
            )
        free = min({*range(self.limits.num_slots)} - taken)
        slot = self._loaded[name].slot if name in self._loaded else free
        self._loaded.pop(name, None)  # if the upload breaks off, the slot is nobody's
        own = {module: self._own_shards(module, *pair) for module, pair in fused.items()}
        self._upload(loaded := _LoadedAdapter(slot, source, own))
        self._loaded[name] = loaded

    def drop(self, name: str) -> None:
        del self._loaded[name]

    def restore(self) -> None:
        """Upload all adapters again, after a resume."""
        for each in self._loaded.values():
            self._upload(each)

    def pack(self, fused: FusedLora) -> list[bytes]:
        """Encode an adapter for the other ranks."""
        return [safetensors.torch.save({"down": down, "up": up}) for down, up in fused.values()]

    def unpack(self, packed: list[bytes]) -> FusedLora:
        modules = zip(self.factors, map(safetensors.torch.load, packed), strict=True)
        return {module: (each["down"], each["up"]) for module, each in modules}

    def _own_shards(self, module: str, down: torch.Tensor, up: torch.Tensor) -> _DownUp:
        """This rank's shards: the factor that has the weight's split axis is sharded as it is."""
        if not self._sharding or (name := f"{module}.weight") not in self._sharding.specs:
            return down, up
        if self._sharding.specs[name].axis == INPUTS:
            return self._sharding.shard(name, down).clone(), up
        return down, self._sharding.shard(name, up).clone()

    def _upload(self, adapter: _LoadedAdapter) -> None:
        if self._region.is_resident:
            for name, (down, up) in adapter.fused.items():
                self.factors[name].down[adapter.slot] = down
                self.factors[name].up[adapter.slot] = up

    def _shapes(self, parameter: Parameter) -> tuple[tuple[int, int], tuple[int, int]]:
        outputs, inputs = parameter.shape
        return (len(parameter.parts) * self._rank, inputs), (outputs, self._rank)

    def _rounded(self, pairs: Mapping[str, LoraPair]) -> dict[str, torch.Tensor]:
        """The checked factors, rounded as the training pass rounds them."""
        given = {}
        for name, (down, up, scale) in pairs.items():
            rank, shape = len(down), self._weight_shapes[name]
            if rank > self.limits.max_rank:
                raise WeightUpdateError(
                    f"{name} has rank {rank}, and max_lora_rank is {self.limits.max_rank}"
                )
            if (up.shape, down.shape) != ((shape[0], rank), (rank, shape[-1])):
                raise WeightUpdateError(
                    f"{name} has the shape {list(shape)}, and its factors have {list(up.shape)} "
                    f"and {list(down.shape)}"
                )
            if self.limits.casts_factors:
                down, up = down.to(self._dtype), up.to(self._dtype)
            scaled = up if scale == 1 else up.float() * scale
            given[name] = LoraPair(down, scaled, 1.0), self._dtype
        factors = dict(named_factors(given))
        if bad := not_finite(factors, self._dtype):
            raise WeightUpdateError(f"NaN, infinity or a value too large in the factor {bad[0]}")
        return factors


def on_host(pairs: Mapping[str, _DownUp | LoraPair]) -> dict[str, _DownUp]:
    """Copies of the factors, for which the host waits only once."""
    copy = partial(torch.Tensor.to, device="cpu", non_blocking=True, copy=True)
    copies = {name: (copy(pair[0]), copy(pair[1])) for name, pair in pairs.items()}
    for device in {each.device for pair in pairs.values() for each in pair[:2] if each.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies


def padded_rank(rank: int) -> int:
    """As the kernels take it."""
    return max(1 << (rank - 1).bit_length(), 16)


def loaded_rounding(trainer_dtype: str | None, dtype: torch.dtype) -> tuple[str, bool]:
    """The `sum_dtype` and `casts_factors` of the adapters that users load into an engine."""
    sum_dtype = "float32" if trainer_dtype == "float32" else str(dtype).removeprefix("torch.")
    return sum_dtype, trainer_dtype not in (None, "float32")


def widened(limits: LoraLimits | None, pairs: Mapping[str, LoraPair]) -> LoraLimits:
    """Limits that leave room for one more kind of adapter."""
    rank = min(max(len(pair.down) for pair in pairs.values()), MAX_RANK)
    targets = sorted({name.split(".")[-2] for name in pairs})
    if limits is None:
        return LoraLimits(1, rank, targets, _sum_dtype(pairs))
    targets = [*limits.targets, *targets] if limits.targets else []
    return limits._replace(
        max_rank=max(limits.max_rank, rank), targets=targets, sum_dtype=_sum_dtype(pairs)
    )


def _sum_dtype(pairs: Mapping[str, LoraPair]) -> str:
    """The dtype in which a trainer adds its adapter's term, which is that of the factors."""
    return str(next(iter(pairs.values())).down.dtype).removeprefix("torch.")


def adaptable_names(spec: Spec) -> set[str]:
    """The weights on which an adapter can be served, fused or in parts."""
    if not (isinstance(spec, ModelSpec) and spec.task.kind == "generate"):
        return set()
    return _names(_targets(spec.layout, ()))


def _names(parameters: list[Parameter]) -> set[str]:
    return {name for each in parameters for name in (each.name, *each.parts)}


def _targets(layout: Layout, wanted: Collection[str]) -> list[Parameter]:
    """The weights to reserve factors for. A fused one has them for all parts if one is named."""
    dense = [each for each in layout.parameters if each.is_projection and not each.num_experts]
    kinds = [{name.split(".")[-2] for name in (each.name, *each.parts)} for each in dense]
    if unknown := {*wanted} - {"all"}.union(*kinds):
        known = sorted(set().union(*kinds))
        raise ConfigError(f"lora_target_modules has {min(unknown)!r}; use all, or of {known}")
    takes_all = not wanted or "all" in wanted
    return [each for each, own in zip(dense, kinds, strict=True) if takes_all or own & {*wanted}]
