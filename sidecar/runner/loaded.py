"""A decoder, with all that follows from its weights and outlives a KV pool."""

from typing import NamedTuple

import torch

from sidecar.models.borrowed import BorrowedDecoder
from sidecar.models.borrowed_spec import BorrowedSpec
from sidecar.models.decoder import Decoder
from sidecar.models.spec import ModelSpec
from sidecar.models.vision import Tower
from sidecar.runner.features import PictureFeatures
from sidecar.runner.kv_scales import measure_scales
from sidecar.runner.setup import Setup
from sidecar.weights.bank import AdapterBank
from sidecar.weights.store import WeightStore


class Loaded(NamedTuple):
    setup: Setup
    model: Decoder | BorrowedDecoder
    adapters: AdapterBank | None
    features: PictureFeatures | None
    kv_scales: torch.Tensor | None  # [layer, 2]; graphs read it, so it is written in place

    def refresh(self) -> bool:
        """After the weights have changed. Return whether the scales of KV have too."""
        if self.features:
            self.features.forget()
        precision = self.setup.precision
        if self.kv_scales is None or precision.kv_scales:
            return False
        scales = measure_scales(self.model, precision.kv_dtype, self.setup.context_length)
        has_changed = not torch.equal(scales, self.kv_scales)
        self.kv_scales.copy_(scales)
        return has_changed


def load_decoder(
    setup: Setup, spec: ModelSpec | BorrowedSpec, store: WeightStore, bank: AdapterBank | None
) -> Loaded:
    model: Decoder | BorrowedDecoder
    features = kv_scales = None
    if isinstance(spec, BorrowedSpec):
        model = BorrowedDecoder(spec, store.tensors, setup.ops())
    else:
        model = Decoder(
            spec, store.tensors, store.matrices(), setup.ops(), setup.context_length, setup.ranks
        )
        features = PictureFeatures(Tower(spec.vision, store.tensors)) if spec.vision else None
    if setup.precision.kv_dtype != setup.dtype:
        given = setup.precision.kv_scales or (1.0,) * spec.num_layers
        # Rows of four keep each layer's pair aligned alike, so the kernels are compiled once.
        kv_scales = torch.tensor([[each] * 4 for each in given], dtype=torch.float32)
        kv_scales = kv_scales.to(setup.device)[:, :2]
    return Loaded(setup, model, bank, features, kv_scales)
