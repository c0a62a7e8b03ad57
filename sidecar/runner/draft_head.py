"""An EAGLE draft head on the device. Its memory is released and resumed with the target's."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from sidecar.errors import ConfigError
from sidecar.memory.region import Region
from sidecar.models.eagle import FUSION, FUSION_BIAS
from sidecar.runner.loaded_model import LoadedModel
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.precision import Precision
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.weights.backup import HostBackup
from sidecar.weights.rounding import Rounding
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import UpdateOptions, WeightWriter


class DraftHead:
    """Holds the head's weights, which are random without a checkpoint, and its decoder."""

    def __init__(self, resolved: ResolvedConfig, region: Region) -> None:
        assert resolved.speculation and resolved.speculation.head
        spec, dtype = resolved.speculation.head, resolved.dtype
        self.store = WeightStore(spec.layout, dtype, region)
        if checkpoint := resolved.speculation.checkpoint:
            self.store.write(FUSION_BIAS, torch.zeros(self.store.shapes[FUSION_BIAS]))
            try:
                checkpoint.load_into(Rounding(spec.layout, dtype, None), self.store)
            except ConfigError as problem:
                raise ConfigError(f"the draft model is no EAGLE head: {problem}") from None
        else:
            self.store.fill_randomly()
        own = replace(
            resolved, spec=spec, precision=Precision({}, dtype, None), lora=None,
            records_routes=False, is_deterministic=False, speculation=None,
        )  # fmt: skip
        self._loaded, self._fusion = LoadedModel(own, self.store), self.store.matrices()[FUSION]
        self.backup = HostBackup(self.store.slab)  # brings the weights back after a release
        self.backup.save()

    def attach(self, target: PagedDecoder, num_pages: int, *regions: Region) -> None:
        """Give the head KV in each new pool of the target's."""
        assert target.states
        self.target, self.states = target, target.states
        self.decoder = PagedDecoder(self._loaded, num_pages, *regions)

    def embed(self, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """The decoder's input, from tokens and the hidden states that they were drawn from."""
        pairs = torch.cat([self.target.model.embed(tokens), states], dim=1)
        return self.decoder.model.ops.project(pairs, self._fusion).sum(0).to(pairs.dtype)

    def update(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
        """All are checked before any is written. Those that are left out stay."""
        self.states.num_consumed[:] = 0  # the head's KV is that of its old weights
        (writer := WeightWriter(self.store, None, UpdateOptions())).apply(list(named_tensors))
        self.store.wait_for_writes()
        self.backup.save()
        return f"updated {len(writer.written)} tensors of the draft head"
