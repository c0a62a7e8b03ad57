"""What rollouts say about the distribution that they were drawn from, which the pass follows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sidecar.errors import RequestError, name_some
from sidecar.protocol.replies import PrecisionInfo, SettingsSpan
from sidecar.training.policy import Policy
from sidecar.training.precision import precision_of
from sidecar.training.rollouts import Sequence
from sidecar.training.weights import LoadedAdapter


class SampledSettings:
    """The `sampled_with` of one call's rollouts. A pair of ids and a mask has none."""

    def __init__(self, rollouts: list[Any]) -> None:
        self._spans = [*map(_spans, rollouts)]

    def common(self, key: str, argument: str) -> Any:
        """A setting that one pass cannot vary, or None. The caller's `argument` overrides it."""
        values = [span["settings"].get(key) for spans in self._spans for span in spans]
        if others := [each for each in values if each != values[0]]:
            raise RequestError(
                f"the rollouts were sampled with {key}={values[0]!r:.80} and with "
                f"{others[0]!r:.80}; make a call for each, or pass {argument}"
            )
        return values[0] if values else None

    def precision(self) -> PrecisionInfo:
        return precision_of(x["settings"].get("precision", {}) for row in self._spans for x in row)

    def temperatures(self, sequences: list[Sequence]) -> np.ndarray:
        """That of each scored token, end to end."""
        rows = []
        for index, (spans, sequence) in enumerate(zip(self._spans, sequences, strict=True)):
            values = [span["settings"].get("temperature", np.nan) for span in spans]
            rows.append(row := np.full(len(sequence.positions), np.nan))
            if len({*values}) == 1:  # then also if the caller has cut it, or changed its mask
                row[:] = values[0]
            for span, value in zip(spans, values, strict=True):
                first, end = (sequence.positions + 1).searchsorted([span["start"], span["end"]])
                row[first:end] = value
            if not (row >= 0).all():
                raise RequestError(
                    f"rollout {index} does not say at which temperature its tokens were sampled; "
                    "pass temperature",
                    "temperature",
                )
        return np.concatenate(rows)

    def loaded_adapter(self, policy: Policy) -> LoadedAdapter | None:
        """The model must have it. It may be disabled, since that is how a reference scores."""
        if (name := self.common("lora_path", "ignore_lora_path=True")) is None:
            return None
        layers = [each for each in policy.modules.values() if "lora_A" in each._modules]
        active = {adapter for each in layers for adapter in each.active_adapters}
        if not layers:
            mismatch = "the model has no LoRA adapter"
        elif name not in active and any(name in each.lora_A for each in layers):
            mismatch = f"the model's active one is {name_some(map(repr, sorted(active)))}"
        else:
            return LoadedAdapter(self.common("trainer_dtype", "ignore_lora_path=True"))
        raise RequestError(
            f"the rollouts were sampled with the adapter {name!r}, and {mismatch}. If that is "
            "meant, pass ignore_lora_path=True"
        )


def _spans(rollout: Any) -> list[SettingsSpan]:
    if not isinstance(rollout, Mapping):
        return [*getattr(rollout, "sampled_with", ())]
    settings = rollout.get("meta_info", {}).get("sampled_with")
    return [SettingsSpan(start=0, end=0, settings=settings)] if settings else []
