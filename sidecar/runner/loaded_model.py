"""Builds a decoder over the stored weights."""

import time

import torch

from sidecar.models.decoder import Decoder
from sidecar.models.drafts.model import DRAFT_MODELS, Target
from sidecar.models.drafts.spec import DraftSpec
from sidecar.models.rope import rope_tables
from sidecar.models.spec import ModelSpec
from sidecar.models.transformers_decoder import TransformersDecoder
from sidecar.models.transformers_spec import TransformersSpec
from sidecar.models.vision import VisionTower
from sidecar.runner.image_features import ImageFeatures
from sidecar.runner.kv_scales import measure_scales, upload_scales
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.weights.lora.bank import AdapterBank
from sidecar.weights.store import WeightStore


class LoadedModel:
    """A decoder with its adapters, vision tower and KV scales, which outlive a KV pool."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        store: WeightStore,
        adapters: AdapterBank | None = None,
        target: Target | None = None,  # of a draft head
    ) -> None:
        self.resolved, self.adapters = resolved, adapters
        self.model = _decoder(resolved, store, target)
        spec, self.features = self.model.spec, None
        if isinstance(spec, ModelSpec) and spec.vision:
            self.features = ImageFeatures(VisionTower(spec.vision, store.tensors))
        self.precision = resolved.precision.info
        self.kv_scales = None  # [cache, 2]; graphs read it, so it is written in place
        if resolved.precision.kv_dtype != resolved.dtype:
            given = resolved.precision.kv_scales or (1.0,) * spec.num_layers
            pairs = [[given[x]] * 2 for x in spec.cache_layers]
            self.kv_scales = upload_scales(pairs, resolved.device)
            self.precision = self.precision | {"kv_scales": pairs, "scaled_at": time.time()}

    def refresh(self) -> bool:
        """After the weights have changed. Return whether the scales of KV have too."""
        if self.features:
            self.features.forget()
        precision = self.resolved.precision
        if self.kv_scales is None or precision.kv_scales:
            return False
        like, length = self.kv_scales.to(self.resolved.dtype), self.resolved.context_length
        scales = measure_scales(self.model, like, precision.kv_dtype, length)
        self.kv_scales.copy_(scales)
        if has_changed := (pairs := scales.tolist()) != self.precision["kv_scales"]:
            self.precision = self.precision | {"kv_scales": pairs, "scaled_at": time.time()}
        return has_changed


def _decoder(
    resolved: ResolvedConfig, store: WeightStore, target: Target | None
) -> Decoder | TransformersDecoder:
    spec, ops = resolved.own_spec, resolved.ops()
    if isinstance(spec, TransformersSpec):
        return TransformersDecoder(spec, store.tensors, ops)
    assert isinstance(spec, ModelSpec)
    like = torch.empty(0, dtype=resolved.dtype, device=resolved.device)
    ropes = rope_tables(spec.text_config, spec.rope_dims, resolved.context_length, like)
    if isinstance(spec, DraftSpec) and target:
        return DRAFT_MODELS[type(spec)](spec, store.tensors, store.matrices(), ops, ropes, target)
    return Decoder(spec, store.tensors, store.matrices(), ops, ropes, resolved.ranks)
