"""A text that starts with a BOS, as a chat template leaves it, gets no second one."""

from typing import Any


def with_one_bos(processor: Any, rows: list[list[int]]) -> list[list[int]]:
    bos = getattr(processor, "tokenizer", processor).bos_token_id
    return [row[1:] if row[:2] == [bos, bos] else row for row in rows]
