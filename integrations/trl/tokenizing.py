"""Turns a trainer's prompts into ids, so that it trains on those that the engine gets."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from transformers import ProcessorMixin

from sidecar.integrations.trl.grouping import is_trls_own
from sidecar.integrations.trl.images import images_in


def wrapped(trainer: Any) -> Callable[[list[Any]], tuple[Any, ...]]:
    """Its `_tokenize_prompts`, with one BOS, and run once for all the copies of a prompt."""
    theirs, processor = trainer._tokenize_prompts, trainer.processing_class
    are_copies_equal = is_trls_own(trainer, "_tokenize_prompts") and not (
        isinstance(processor, ProcessorMixin) or getattr(trainer, "environment_factories", None)
    )

    def once_each(prompts: list[Any]) -> tuple[Any, ...]:
        runs = [[*run] for _, run in groupby(prompts)]
        rows, *rest = theirs([run[0] for run in runs])
        ids = [[*row] for row, run in zip(rows, runs, strict=True) for _ in run]
        return theirs(prompts) if any(rest) else (ids, *rest)  # which has a row for each prompt

    def tokenize(prompts: list[Any]) -> tuple[Any, ...]:
        ids, *rest = once_each(prompts) if are_copies_equal else theirs(prompts)
        return _with_one_bos(processor, ids) if isinstance(prompts[0], str) else ids, *rest

    return tokenize


def as_grpo(trainer: Any, prompts: list[Any]) -> tuple[list[list[int]], Any]:
    """The ids of each prompt, and its images."""
    from trl import prepare_multimodal_messages

    processor = trainer.processing_class
    if isinstance(prompts[0], str):
        return _with_one_bos(processor, processor(text=prompts)["input_ids"]), None
    if isinstance(processor, ProcessorMixin):
        prompts = [*map(prepare_multimodal_messages, prompts)]
    ids = processor.apply_chat_template(
        prompts, chat_template=trainer.chat_template, add_generation_prompt=True, tokenize=True,
        return_dict=True, **trainer.chat_template_kwargs,
    )["input_ids"]  # fmt: skip
    return ids, [*map(images_in, prompts)]


def _with_one_bos(processor: Any, rows: list[list[int]]) -> list[list[int]]:
    """A text that starts with a BOS, as a chat template leaves it, gets no second one."""
    bos = getattr(processor, "tokenizer", processor).bos_token_id
    return [row[1:] if row[:2] == [bos, bos] else row for row in rows]
