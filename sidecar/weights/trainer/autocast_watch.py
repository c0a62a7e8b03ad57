"""Detects a `torch.autocast` in a hand-written training loop, which the model does not show."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from sidecar.errors import WeightUpdateError

NAME_IT = (
    "so whether the trainer runs under autocast is unknown. Start the engine with "
    'trainer_dtype="autocast" or trainer_dtype="float32"'
)


class AutocastWatch:
    """A forward pre-hook that notes whether training passes run under `torch.autocast`.

    Until it has seen one, the module counts as computing in its own dtype. If weights were sent on
    that guess and it proves wrong, the pass raises, so nothing is trained on their samples.
    """

    def __init__(self, has_models: bool) -> None:
        self._has_models = has_models
        self.has_seen_a_pass = self.has_guessed = False
        self._has_trained = False
        self._dtype: torch.dtype | None = None  # of the passes before the last question
        self._has_new_pass = False
        self._new_dtype: torch.dtype | None = None

    @classmethod
    def on(cls, root: Any, models: Sequence[Any], parameters: Sequence[Any]) -> "AutocastWatch":
        """Find or attach the model's watch. All engines and clients share what it has seen."""
        modules = [root, *models]
        hooks = [hook for module in modules for hook in module._forward_pre_hooks.values()]
        if not (watch := next((each for each in hooks if isinstance(each, cls)), None)):
            watch = cls(bool(models))
            if trained := [each for each in parameters if each.requires_grad]:
                trained[0].register_post_accumulate_grad_hook(watch._note_gradient)
        for module in modules:
            if watch not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(watch, with_kwargs=True)
        if dtype := autocast_dtype(parameters[0].device.type):  # the caller's own scope
            watch._has_new_pass, watch._new_dtype = True, dtype
        return watch

    def dtype(self, is_told: bool) -> torch.dtype | None:
        """The dtype of autocast, if any of the latest passes ran under it."""
        if self._has_new_pass:
            self.has_seen_a_pass, self._dtype = True, self._new_dtype
            self._has_new_pass, self._new_dtype = False, None
        if self._has_trained and not (self.has_seen_a_pass or is_told):
            raise WeightUpdateError(
                "the model is trained by a forward pass that hooks do not see, such as one that "
                f"was compiled before its first sync, {NAME_IT}"
            )
        return self._dtype

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            return
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Tensor):
                if dtype := autocast_dtype(each.device.type):
                    self._has_new_pass, self._new_dtype = True, dtype
                    self._refuse_a_wrong_guess()
                # A wrapper may yet enter autocast, in compiled code that skips the inner hooks.
                elif is_model(getattr(module, "_orig_mod", module)) or not self._has_models:
                    self._has_new_pass = True
                return

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a hook that does nothing, and needs no sidecar."""
        return getattr, (nullcontext(), "__exit__")

    def _note_gradient(self, parameter: torch.Tensor) -> None:
        self._has_trained = True

    def _refuse_a_wrong_guess(self) -> None:
        if self.has_guessed:
            self.has_guessed = False
            raise WeightUpdateError(
                "this model trains under autocast, but its last sync came before any forward "
                "pass had shown that, so the engine has its fp32 weights and samples from another "
                'policy. Start the engine with trainer_dtype="autocast", or sync within autocast'
            )


def is_model(module: Any) -> bool:
    """Whether it is one of transformers' models, and no wrapper or layer."""
    return hasattr(type(module), "base_model_prefix")


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None
