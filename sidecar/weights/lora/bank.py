"""The device memory of the loaded LoRA adapters."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import safetensors.torch
import torch

from sidecar.errors import ConfigError, RequestError, WeightUpdateError, suggest
from sidecar.kernels.routing import Factors
from sidecar.memory.region import Region
from sidecar.models.hf_config import Spec
from sidecar.models.layout import Layout, Parameter
from sidecar.models.sharding import INPUTS, Sharding
from sidecar.models.spec import ModelSpec
from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.rounding import unbiased_factor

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
        self._sharding = sharding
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
        left, fused = dict(pairs), {}
        for parameter in self._targets:
            down, up = (
                torch.zeros(size, dtype=self._dtype, device="cpu")
                for size in self._shapes(parameter)
            )
            widths = [shape[0] for shape in parameter.parts.values()]
            whole = self._checked(parameter.name, left.pop(parameter.name, None), parameter.shape)
            pieces = whole and [(whole[0], each) for each in whole[1].split(widths)]
            places = zip(
                parameter.parts.items(), down.split(self._rank), up.split(widths), strict=True
            )
            for index, ((part, shape), part_down, part_up) in enumerate(places):
                pair = pieces[index] if pieces else self._checked(part, left.pop(part, None), shape)
                if pair:
                    part_down[: len(pair[0])], part_up[:, : len(pair[0])] = pair
            fused[parameter.name.removesuffix(".weight")] = down, up
        if left:
            raise WeightUpdateError(
                f"{min(left)} takes no adapter: only the attention and MLP projections of the "
                "language model do, as far as lora_target_modules names them"
            )
        return fused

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
        if not self._sharding:
            return down, up
        if self._sharding.specs[name := f"{module}.weight"].axis == INPUTS:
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

    def _checked(self, name: str, pair: LoraPair | None, shape: tuple[int, ...]) -> _DownUp | None:
        if pair is None:
            return None
        rank = len(pair.down)
        if rank > self.limits.max_rank:
            raise WeightUpdateError(
                f"{name} has rank {rank}, and max_lora_rank is {self.limits.max_rank}"
            )
        if (pair.up.shape, pair.down.shape) != ((shape[0], rank), (rank, shape[1])):
            raise WeightUpdateError(
                f"{name} has the shape {list(shape)}, and its factors have {list(pair.up.shape)} "
                f"and {list(pair.down.shape)}"
            )
        down, up = pair.down, pair.up
        if self.limits.casts_factors:
            down, up = down.to(self._dtype), up.to(self._dtype)
        down = unbiased_factor(f"{name} A", down, self._dtype)
        up = unbiased_factor(
            f"{name} B", up if pair.scale == 1 else up.float() * pair.scale, self._dtype
        )
        if not (down.isfinite().all() and up.isfinite().all()):
            raise WeightUpdateError(f"NaN, infinity or a value too large in the factors of {name}")
        return down, up


def padded_rank(rank: int) -> int:
    """As the kernels take it."""
    return max(1 << (rank - 1).bit_length(), 16)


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
