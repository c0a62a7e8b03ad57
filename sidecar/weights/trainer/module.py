"""Reads the tensors that a trainer's module computes with, under names without its wrappers."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from sidecar.errors import WeightUpdateError
from sidecar.memory.residency import WEIGHTS
from sidecar.models.spec import HEAD
from sidecar.weights.lora.unmerged import named_factors
from sidecar.weights.named_tensors import drain_on_error
from sidecar.weights.rounding import Rounding
from sidecar.weights.trainer import shards
from sidecar.weights.trainer.autocast_watch import is_model
from sidecar.weights.trainer.casts import TrainerCasts
from sidecar.weights.trainer.sources import ModuleSources

PASSES_PER_UPDATE = 2  # one to check and one to write


class ModuleTensors(ModuleSources):
    """A module's tensors. Its gathers depend on it alone, so a rank with no engine can join."""

    def __init__(self, module: torch.nn.Module, bucket_bytes: int = shards.BUCKET_BYTES) -> None:
        if not isinstance(module, torch.nn.Module):
            raise WeightUpdateError(f"expected a torch.nn.Module, not {type(module).__name__}")
        if not (isinstance(bucket_bytes, int) and bucket_bytes > 0):
            raise WeightUpdateError(
                f"bucket_bytes must be a positive integer, not {bucket_bytes!r}"
            )
        self.casts = TrainerCasts()
        self.wanted: Mapping[str, str] = {}  # the paths to read, and the engine's name for each
        self._root = module
        self._unmerged: dict[str, torch.dtype] = {}  # and what each such layer computes in
        self._bucket_bytes = bucket_bytes
        self._num_passes = 0
        shards.reshard(module)
        super().__init__(module, "", self.casts.read)

    def choose(self, prefix: str, wanted: Mapping[str, str], rounding: Rounding) -> None:
        """Say where the policy is, and which tensors to read."""
        self.wanted = wanted
        self.adapted = {path for path in self.adapted if path.startswith(prefix)}
        models = [
            m for path, m in self.configured.items() if path.startswith(prefix) and is_model(m)
        ]
        parameters = [each for path in wanted for each in self.sources[path].parameters]
        layout = rounding.layout
        heads = {HEAD, layout.aliases.get(HEAD)} if HEAD not in layout.offsets else set()
        in_fp32 = (self.sources[path] for path, name in wanted.items() if name in heads)
        outside_autocast = {id(each) for source in in_fp32 for each in source.parameters}
        self.casts.find(self._root, models, parameters, rounding, outside_autocast)

    def keep_adapters_apart(self, adaptable: Collection[str]) -> None:
        """Send LoRA factors unmerged, for the `adaptable` weights that compute in 16 bits."""
        embedding = self.sources[next(iter(self.wanted))].parameters[0]
        for path, name in self.wanted.items():
            source = self.sources[path]
            if not (source.compute_apart and name in adaptable):
                continue
            like = [source.parameters[0]]
            if source.is_quantized:
                # A quantized layer answers in its input's dtype. Autocast narrows attention's.
                like = [embedding, source.parameters[-1]] if ".o_proj." in name else [embedding]
            if narrow := [d for d in map(self.casts.dtype_of, like) if d.itemsize == 2]:
                self._unmerged[path] = narrow[0]
                self.casts.skip_guess(source.parameters)

    def plan_one_pass(self, rounding: Rounding) -> Rounding | None:
        """If `read` need make no weight anew, so that all can be held at once: how to round them.

        It then leaves the trainer's casts to that rounding.
        """
        cast = {}
        for path, name in self.wanted.items():
            source = self.sources[path]
            is_merged = source.compute_apart and path not in self._unmerged
            if (stored := source.stored) is None or is_merged:
                return None
            if (dtype := self.casts.dtype_of(stored)) != stored.dtype:
                if dtype != rounding.dtype or name not in rounding.layout.offsets:
                    return None
                cast[name] = stored
        if shards.is_sharded(self.sources):
            return None
        self.casts.leave_out(cast.values())
        return rounding._replace(nearest={*cast})

    def read(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The values that the forward pass computes with, by the engine's names."""
        self._num_passes += 1
        pairs = {}
        with drain_on_error(paths := shards.gathered(self.sources, self._bucket_bytes)):
            for path in paths:
                source = self.sources[path]
                if path in self._unmerged and source.compute_apart:
                    weight, pair = source.compute_apart()
                    yield self.wanted[path], weight
                    pairs[self.wanted[path]] = pair, self._unmerged[path]
                elif path in self.wanted:
                    yield self.wanted[path], source.compute()
                elif any(hasattr(each, "full_tensor") for each in source.parameters):
                    with suppress(WeightUpdateError):  # the other ranks of FSDP2 gather it too
                        source.compute()
        yield from named_factors(pairs)

    def finish_passes(self, count: int = PASSES_PER_UPDATE) -> None:
        """Join what is left of an update's gathers."""
        while self._num_passes < count and shards.is_sharded(self.sources):
            deque(self.read(), maxlen=0)


def resume_weights(
    engine: Any, model: torch.nn.Module, bucket_bytes: int = shards.BUCKET_BYTES
) -> None:
    """Resume ahead of an update. If that fails, the other ranks still get their gathers."""
    try:
        engine.resume_memory_occupation([WEIGHTS])
    except Exception:
        with suppress(Exception):
            ModuleTensors(model, bucket_bytes).finish_passes()
        raise
