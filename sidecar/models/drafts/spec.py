"""The shape and the parameters of each kind of draft head."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

from sidecar.errors import ConfigError
from sidecar.models.layout import Layout, Parameter, Renames, dense, plain
from sidecar.models.renames import transformers_renames
from sidecar.models.spec import HEAD, DecoderShape, ModelSpec

DRAFT_TO_TARGET = "d2t"  # for each token of a draft vocabulary, what to add to get the target's id
FORMAT_KEY, FORMAT_VERSION = "sidecar_head_version", 1  # in the config.json of a head that we saved


@dataclass(frozen=True)
class DraftSpec(ModelSpec):
    """A decoder whose input is a hidden state and the token that was drawn from it."""

    kind: ClassVar[str]

    @classmethod
    def of(cls, decoder: ModelSpec, **more: Any) -> Self:
        return cls(**{each.name: getattr(decoder, each.name) for each in fields(decoder)} | more)

    @property
    def fusion(self) -> str:
        return f"{self.root}.fc"

    def borrowed(self, target: ModelSpec) -> list[str]:
        """The names of the target's tensors that it reads."""
        return [target.embedding, HEAD]

    @property
    def weights_in_a_step(self) -> int:
        """How many a step multiplies by, with those of the output layer."""
        return self.layout.numel + self.vocab_size * self.hidden_size

    def _layout(self, parameters: list[Parameter], unused: tuple[str, ...], own: Renames) -> Layout:
        renames = own + transformers_renames(self.hf_config.model_type) + self.architecture.renames
        return Layout(parameters, {}, self.root, unused, renames)


@dataclass(frozen=True)
class EagleSpec(DraftSpec):
    """`fc`, and then layers without their first norm and with no last one."""

    kind = "EAGLE"

    @cached_property
    def layout(self) -> Layout:
        _, *layers = self._layer_parameters()
        fusion = dense(self.fusion, 2 * self.hidden_size, self.hidden_size, True, None)
        return self._layout([*fusion, *layers], ("embed_tokens.", "lm_head."), ())


@dataclass(frozen=True)
class MtpSpec(DraftSpec):
    """A norm for each input, `fc`, a layer and a last norm. Its tensors have Qwen's names."""

    kind = "MTP"
    # DeepSeek and GLM store it as one more of the model's layers, with this number.
    stored_as: int | None = None

    @property
    def root(self) -> str:
        return "mtp"

    @property
    def input_norms(self) -> tuple[str, str]:
        return "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"

    @cached_property
    def layout(self) -> Layout:
        hidden = self.hidden_size
        parameters = [
            *(plain(name, hidden) for name in self.input_norms),
            *dense(self.fusion, 2 * hidden, hidden, False, None),
            *self._layer_parameters(),
            plain(f"{self.final_norm}.weight", hidden),
        ]
        renames = [(r"^model\.mtp\.", "mtp.")]
        if self.stored_as is not None:
            layer = rf"^(model\.)?layers\.{self.stored_as}\."
            renames += [
                (layer + "enorm.weight", self.input_norms[0]),
                (layer + "hnorm.weight", self.input_norms[1]),
                (layer + "eh_proj", self.fusion),
                (layer + r"shared_head\.norm", self.final_norm),
                (layer, "mtp.layers.0."),
            ]
        copies = "layers.0.embed_tokens.", "layers.0.shared_head.head."  # of the target's
        return self._layout(parameters, copies, (*renames,))


@dataclass(frozen=True)
class Eagle3Spec(DraftSpec):
    """`fc` joins the target's stream at several depths. A layer reads that beside the embedding."""

    kind = "EAGLE-3"
    taps: tuple[int, ...]  # the target's layers whose inputs it reads, in order
    target_width: int
    has_fusion_bias: bool
    norms_taps_together: bool
    norms_each_tap: bool
    norms_output: bool  # whether the states that it hands on have been through its last norm
    has_embedding: bool
    num_outputs: int | None  # of its own output layer, if it has one

    @property
    def has_draft_vocabulary(self) -> bool:
        return self.num_outputs not in (None, self.vocab_size)

    def borrowed(self, target: ModelSpec) -> list[str]:
        return [target.embedding] * (not self.has_embedding) + [HEAD] * (not self.num_outputs)

    @property
    def weights_in_a_step(self) -> int:
        layer = sum(math.prod(each.shape) for each in self._layer_parameters())
        return layer + (self.num_outputs or self.vocab_size) * self.hidden_size

    @property
    def tap_norms(self) -> list[str]:
        return [f"model.fc_norm.{i}.weight" for i in range(len(self.taps) * self.norms_each_tap)]

    @cached_property
    def layout(self) -> Layout:
        hidden, width = self.hidden_size, len(self.taps) * self.target_width
        parameters = [
            *[plain("model.input_norm.weight", width)] * self.norms_taps_together,
            *(plain(name, self.target_width) for name in self.tap_norms),
            *dense(self.fusion, width, hidden, self.has_fusion_bias, None),
            *self._layer_parameters(),
            plain(f"{self.final_norm}.weight", hidden),
            *[plain(self.embedding, self.vocab_size, hidden)] * self.has_embedding,
        ]
        if count := self.num_outputs:
            parameters.append(plain(HEAD, count, hidden))
            # The store holds floats, and fp32 has every token id.
            parameters += [plain(DRAFT_TO_TARGET, count, is_fp32=True)] * self.has_draft_vocabulary
        depths = enumerate(("low", "mid", "high"))
        renames = ("midlayer", "layers.0"), *((f"aux_norm_{x}", f"fc_norm.{i}") for i, x in depths)
        unused = "t2d", DRAFT_TO_TARGET, "embed_tokens.", "verifier_"
        return self._layout(parameters, unused, renames)


def require_same(target: DecoderShape, **sizes: int) -> None:
    for name, size in sizes.items():
        if size != getattr(target, name):
            raise ConfigError(
                f"the draft model's {name} is {size}, and the model's is {getattr(target, name)}"
            )
