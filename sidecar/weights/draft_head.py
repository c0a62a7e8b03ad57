"""The weights of an EAGLE draft head. A copy on the host brings them back after a release."""

from collections.abc import Iterable

import torch

from sidecar.errors import ConfigError
from sidecar.memory.region import Region
from sidecar.models.eagle import FUSION_BIAS, EagleSpec
from sidecar.weights.backup import HostBackup
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import UpdateOptions, WeightWriter


class DraftWeights:
    """Holds and updates the draft head's tensors, which are random without a checkpoint."""

    def __init__(
        self, spec: EagleSpec, checkpoint: Checkpoint | None, dtype: torch.dtype, region: Region
    ) -> None:
        self.store = WeightStore(spec.layout, dtype, region)
        if checkpoint:
            self.store.write(FUSION_BIAS, torch.zeros(self.store.shapes[FUSION_BIAS]))
            try:
                checkpoint.load_into(Rounding(spec.layout, dtype, None), self.store)
            except ConfigError as problem:
                raise ConfigError(f"the draft model is no EAGLE head: {problem}") from None
        else:
            self.store.fill_randomly()
        self.backup = HostBackup(self.store.slab)
        self.backup.save()

    def update(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
        """All are checked before any is written. Those that are left out stay."""
        (writer := WeightWriter(self.store, None, UpdateOptions())).apply(list(named_tensors))
        self.store.wait_for_writes()
        self.backup.save()
        return f"updated {len(writer.written)} tensors of the draft head"
