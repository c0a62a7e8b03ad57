"""Shapes the core's reports into SGLang's replies."""

import base64
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from sidecar.protocol.generate import Alternatives, EngineOutput, EngineRequest
from sidecar.text.output_text import OutputText
from sidecar.text.tokenizer import Tokenizer

Reply = dict[str, Any]


def output_logprobs(reply: Reply) -> list[float]:
    return [row[0] for row in reply["meta_info"]["output_token_logprobs"]]


def restore_tuples(reply: Reply) -> None:
    """JSON has made lists of a reply's `(logprob, token, None)`."""
    for key, rows in reply["meta_info"].items():
        if key.endswith("_token_logprobs"):
            rows[:] = map(tuple, rows)
        elif key.endswith("_logprobs"):
            rows[:] = [row and [*map(tuple, row)] for row in rows]


class ReplyBuilder:
    """Gathers one sample's reports. With `is_incremental`, a reply has only what is new."""

    def __init__(
        self, engine_request: EngineRequest, tokenizer: Tokenizer | None, is_incremental: bool
    ) -> None:
        self._engine_request = engine_request
        self._is_incremental = is_incremental
        self._started = time.perf_counter()
        self.tokens: list[int] = []
        self._outputs: dict[str, list[Any]] = {}
        self._top_p_sets: list[bytes] = []
        self._inputs: dict[str, list[Any]] | None = None
        self._text = OutputText(engine_request, tokenizer) if tokenizer else None
        self._num_characters_sent = 0

    def add(self, progress: EngineOutput) -> Reply:
        prompt = self._engine_request.prompt
        start = len(self.tokens) if self._is_incremental else 0
        self.tokens += progress.tokens
        meta_info: dict[str, Any] = {
            "id": progress.rid,
            "finish_reason": progress.finish_reason,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(self.tokens),
            "cached_tokens": progress.cached_tokens,
            "cached_tokens_details": None,
            "reasoning_tokens": 0,
            "num_retractions": progress.num_retractions,
            "weight_version": progress.weight_version,
            "weight_versions": _spans(progress.version_starts, len(self.tokens)),
            **self._logprobs(progress, start),
        }
        if self._engine_request.params.returns_top_p_sets:
            self._top_p_sets += progress.top_p_sets
            meta_info |= _packed_sets(self._top_p_sets[start:])
        if counts := progress.draft_counts:
            meta_info |= {
                "spec_verify_ct": counts.steps,
                "spec_num_proposed_drafts": counts.proposed,
                "spec_num_correct_drafts": counts.accepted,
                "spec_accept_rate": counts.accepted / counts.proposed,
                "spec_accept_length": 1 + counts.accepted / counts.steps,
            }
        if progress.routes is not None:
            meta_info["routed_experts"] = base64.b64encode(progress.routes).decode()
        if progress.finish_reason:
            meta_info["e2e_latency"] = time.perf_counter() - self._started
        reply = {
            "prompt_ids": self._engine_request.prompt_ids.tolist(),
            "output_ids": self.tokens[start:],
            "meta_info": meta_info,
        }
        if self._text is None:
            return reply
        if progress.finish_reason:
            text, meta_info["finish_reason"] = self._text.finish(
                self.tokens, progress.finish_reason
            )
        else:
            text = self._text.grow(progress.tokens)
        if self._is_incremental:
            text, self._num_characters_sent = text[self._num_characters_sent :], len(text)
        return {"text": text, **reply}

    def _logprobs(self, progress: EngineOutput, start: int) -> dict[str, list[Any]]:
        options = self._engine_request.logprobs
        if options is None:
            return {}
        if self._inputs is None:
            first = options.prompt_start
            scored = [] if first is None else self._engine_request.prompt[first:].tolist()
            self._inputs = self._rows(
                "input",
                scored[: len(progress.prompt_logprobs) + 1],
                [None, *progress.prompt_logprobs],
                [None, *progress.prompt_alternatives],
            )
        new = self._rows("output", progress.tokens, progress.logprobs, progress.alternatives)
        for key, rows in new.items():
            self._outputs.setdefault(key, []).extend(rows)
        return self._inputs | {key: rows[start:] for key, rows in self._outputs.items()}

    def _rows(
        self, side: str, tokens: list[int], logprobs: list[Any], alternatives: list[Any]
    ) -> dict[str, list[Any]]:
        def listed(pick: Callable[[Alternatives], list[tuple[float, int]]]) -> list[Any]:
            return [
                row and [(logprob, token, None) for logprob, token in pick(row)]
                for row in alternatives[: len(tokens)]
            ]

        pairs = zip(logprobs, tokens, strict=False)
        rows = {f"{side}_token_logprobs": [(logprob, token, None) for logprob, token in pairs]}
        options = self._engine_request.logprobs
        if options and options.top_k:
            rows[f"{side}_top_logprobs"] = listed(lambda row: row.top)
        if options and options.token_ids:
            rows[f"{side}_token_ids_logprobs"] = listed(lambda row: row.named)
        return rows


def _packed_sets(sets: list[bytes]) -> dict[str, str]:
    """As slime reads them: base64 of int32, with an offset for each token and one for the end."""
    offsets = np.array([0, *accumulate(len(ids) // 4 for ids in sets)], "<i4")
    return {
        "top_p_token_ids": base64.b64encode(b"".join(sets)).decode(),
        "top_p_token_offsets": base64.b64encode(offsets.tobytes()).decode(),
    }


def _spans(version_starts: list[tuple[str, int]], num_tokens: int) -> list[dict[str, Any]]:
    ends = [start for _, start in version_starts[1:]] + [num_tokens]
    return [
        {"version": version, "start": start, "end": end}
        for (version, start), end in zip(version_starts, ends, strict=False)
    ]
