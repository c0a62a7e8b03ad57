"""A scoring engine as one of TRL's reward functions."""

from collections.abc import Callable
from typing import Any

from sidecar.client.client import Client
from sidecar.engine import Engine


def make_reward_func(
    engine: Engine | Client,
    *,
    label: int | str | None = None,
    name: str = "reward_model",
    add_special_tokens: bool | None = None,
) -> Callable[..., list[float]]:
    """It scores each prompt with its completion. TRL logs the result under `name`.

    As in TRL, plain text gets no special tokens, unless the model is read at a CLS token.
    """
    tokenizer = engine.get_tokenizer()
    if add_special_tokens is None:
        add_special_tokens = tokenizer.cls_token is not None

    def reward(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        joined = [prompt + rest for prompt, rest in zip(prompts, completions, strict=True)]
        if add_special_tokens or not isinstance(joined[0], str):
            return engine.reward(joined, label=label)
        ids = tokenizer(joined, add_special_tokens=False)["input_ids"]
        return engine.reward(input_ids=ids, label=label)

    reward.__name__ = name
    return reward
