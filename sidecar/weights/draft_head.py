"""A draft head's weights. A copy on the host brings them back after a release."""

from collections.abc import Iterable

import torch

from sidecar.errors import ConfigError, WeightUpdateError
from sidecar.memory.region import Region
from sidecar.models.eagle import FUSION_BIAS, EagleSpec
from sidecar.weights.backup import HostBackup
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import WeightWriter


class DraftWeights:
    def __init__(
        self, spec: EagleSpec, checkpoint: Checkpoint | None, dtype: torch.dtype, region: Region
    ) -> None:
        """Without a checkpoint, they are random."""
        self.store = WeightStore(spec.layout, dtype, region)
        if checkpoint:
            self._load(checkpoint)
        else:
            self.store.fill_randomly()
        self.backup = HostBackup(self.store.slab)
        self.backup.save()

    def update(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
        """All are checked before any is written. Those that are left out stay."""
        (update := WeightWriter(self.store)).apply(list(named_tensors))
        self.store.wait_for_writes()
        self.backup.save()
        return f"updated {len(update.written)} tensors of the draft head"

    def _load(self, checkpoint: Checkpoint) -> None:
        self.store.write(FUSION_BIAS, torch.zeros(self.store.shapes[FUSION_BIAS]))
        try:
            WeightWriter(self.store).apply(list(checkpoint.tensors()))
        except WeightUpdateError as problem:
            raise ConfigError(f"{checkpoint.path!r} is no EAGLE head: {problem}") from None
        if self.store.invalid:
            raise ConfigError(f"{checkpoint.path!r} lacks tensors. {self.store.name_invalid()}")
