"""A scoring engine as one of TRL's reward functions."""

from collections.abc import Callable
from typing import Any

from sidecar.interface import EngineInterface


def make_reward_func(
    engine: EngineInterface,
    *,
    label: int | str | None = None,
    name: str = "reward_model",
    add_special_tokens: bool | None = None,
) -> Callable[..., list[float]]:
    """A reward function for TRL, which scores prompt and completion, and is logged as `name`.

    As in TRL, plain text gets no special tokens, unless the model is read at a CLS token.
    """
    tokenizer = engine.get_tokenizer()
    if add_special_tokens is None:
        add_special_tokens = tokenizer.cls_token is not None
    first = tokenizer.decode(tokenizer("")["input_ids"][:1])
    added_start = first if first in (tokenizer.bos_token, tokenizer.cls_token) else ""
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def reward(prompts: list[Any], completions: list[Any], **extras: Any) -> list[float]:
        joined = [prompt + rest for prompt, rest in zip(prompts, completions, strict=True)]
        if isinstance(joined[0], str) and add_special_tokens:
            texts = [each.removeprefix(added_start) for each in joined]  # or it would come twice
            return engine.reward(texts, label=label, verbatim=True)
        if not isinstance(joined[0], str):
            joined = tokenizer.apply_chat_template(
                joined, tokenize=False, **_template_kwargs(extras)
            )
        ids = tokenizer(joined, add_special_tokens=False)["input_ids"]
        for row in ids:  # TRL reads the score at the last token that is not its pad
            while len(row) > 1 and row[-1] == pad:
                row.pop()
        return engine.reward(input_ids=ids, label=label, verbatim=True)  # a sample may hold a pad

    reward.__name__ = name
    return reward


def _template_kwargs(extras: dict[str, Any]) -> dict[str, Any]:
    """The trainer's `chat_template_kwargs`, found through a bound method that it passes us."""
    trainer = getattr(extras.get("log_metric"), "__self__", None)
    return getattr(trainer, "chat_template_kwargs", {})
