"""Builds a decoder over the stored weights."""

from typing import NamedTuple

import torch

from sidecar.models.decoder import Decoder
from sidecar.models.spec import ModelSpec
from sidecar.models.transformers_decoder import TransformersDecoder
from sidecar.models.transformers_spec import TransformersSpec
from sidecar.models.vision import VisionTower
from sidecar.runner.image_features import ImageFeatures
from sidecar.runner.kv_scales import measure_scales
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.weights.lora.bank import AdapterBank
from sidecar.weights.store import WeightStore


class LoadedModel(NamedTuple):
    """A decoder with its adapters, vision tower and KV scales, which outlive a KV pool."""

    resolved: ResolvedConfig
    model: Decoder | TransformersDecoder
    adapters: AdapterBank | None
    features: ImageFeatures | None
    kv_scales: torch.Tensor | None  # [layer, 2]; graphs read it, so it is written in place

    def refresh(self) -> bool:
        """After the weights have changed. Return whether the scales of KV have too."""
        if self.features:
            self.features.forget()
        precision = self.resolved.precision
        if self.kv_scales is None or precision.kv_scales:
            return False
        scales = measure_scales(self.model, precision.kv_dtype, self.resolved.context_length)
        has_changed = not torch.equal(scales, self.kv_scales)
        self.kv_scales.copy_(scales)
        return has_changed


def load_decoder(
    resolved: ResolvedConfig,
    spec: ModelSpec | TransformersSpec,
    store: WeightStore,
    bank: AdapterBank | None,
) -> LoadedModel:
    model: Decoder | TransformersDecoder
    features = kv_scales = None
    if isinstance(spec, TransformersSpec):
        model = TransformersDecoder(spec, store.tensors, resolved.ops())
    else:
        model = Decoder(
            spec,
            store.tensors,
            store.matrices(),
            resolved.ops(),
            resolved.context_length,
            resolved.ranks,
        )
        features = ImageFeatures(VisionTower(spec.vision, store.tensors)) if spec.vision else None
    if resolved.precision.kv_dtype != resolved.dtype:
        given = resolved.precision.kv_scales or (1.0,) * spec.num_layers
        # Rows of four keep each layer's pair aligned alike, so the kernels are compiled once.
        kv_scales = torch.tensor([[each] * 4 for each in given], dtype=torch.float32)
        kv_scales = kv_scales.to(resolved.device)[:, :2]
    return LoadedModel(resolved, model, bank, features, kv_scales)
