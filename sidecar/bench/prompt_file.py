"""Reads the prompts of `--prompts`, a file of JSON lines."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sidecar.errors import ConfigError
from sidecar.text.encodings import wrong_encoding


def read_prompts(path: str, vocab_size: int, load_tokenizer: Callable[[], Any]) -> list[list[int]]:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as problem:
        raise ConfigError(f"cannot read --prompts: {problem}") from None
    if cause := wrong_encoding(data):
        raise ConfigError(f"{path} {cause}")
    lines = [line.decode("utf-8-sig", "surrogateescape") for line in data.splitlines()]
    tokenizer, prompts = functools.cache(load_tokenizer), []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                prompts.append(_token_ids(json.loads(line), vocab_size, tokenizer))
        except (ValueError, RecursionError) as problem:
            reason = f"not JSON: {problem.msg}" if hasattr(problem, "msg") else problem
            raise ConfigError(f"{path}, line {number}: {reason}") from None
    if not prompts:
        raise ConfigError(f"{path} has no prompts")
    return prompts


def _token_ids(row: Any, vocab_size: int, tokenizer: Callable[[], Any]) -> list[int]:
    match row:
        case {"text": _, "input_ids": _}:
            raise ValueError("it has both text and input_ids")
        case {"text": str(text)} if text:
            text.encode()  # a lone surrogate raises here, and would crash the tokenizer
            ids = tokenizer()(text)["input_ids"]
        case {"input_ids": list(ids)}:
            pass
        case _:
            raise ValueError('expected {"text": "..."} or {"input_ids": [...]}')
    if not (ids and all(type(token) is int and 0 <= token < vocab_size for token in ids)):
        raise ValueError(f"a prompt needs one or more token ids from 0 to {vocab_size - 1}")
    return ids
