"""A scoring engine as one of TRL's reward functions."""

from collections.abc import Callable
from typing import Any

from sidecar.engine import Engine


def make_reward_func(
    engine: Engine, *, label: int | str | None = None, name: str = "reward_model"
) -> Callable[..., list[float]]:
    """It scores each prompt with its completion. TRL logs the result under `name`."""

    def reward(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        pairs = zip(prompts, completions, strict=True)
        return engine.reward([prompt + completion for prompt, completion in pairs], label=label)

    reward.__name__ = name
    return reward
