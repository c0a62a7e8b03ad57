"""Shapes the core's outputs into SGLang's replies."""

import base64
import time
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, cast

import numpy as np

from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import EngineOutput
from sidecar.protocol.replies import Reply, SampledWith
from sidecar.text.output_text import OutputText
from sidecar.text.tokenizer import Tokenizer


class ReplyBuilder:
    """Gathers one sample's outputs. With `is_incremental`, a reply has only what is new."""

    def __init__(
        self,
        request: EngineRequest,
        tokenizer: Tokenizer | None,
        is_incremental: bool,
        of_engine: SampledWith,
    ) -> None:
        self._sampled_with: SampledWith = {"temperature": request.params.temperature, **of_engine}
        if request.adapter:
            self._sampled_with["lora_path"] = request.adapter
        self.request, self._tokenizer = request, tokenizer
        self._is_incremental = is_incremental
        self._started = time.perf_counter()
        self.tokens: list[int] = []
        self._outputs: dict[str, list[Any]] = {}
        self._top_p_sets: list[bytes] = []
        self._hidden_states: list[Any] = []  # as bytes, for each position
        self._inputs: dict[str, list[Any]] | None = None
        self._text = OutputText(request, tokenizer) if tokenizer else None
        self._num_characters_sent = 0

    def add(self, output: EngineOutput) -> Reply:
        prompt = self.request.prompt
        start = len(self.tokens) if self._is_incremental else 0
        self.tokens += output.tokens
        if output.precision:
            self._sampled_with = self._sampled_with | {"precision": output.precision.copy()}
        meta_info: dict[str, Any] = {
            "id": output.rid,
            "finish_reason": output.finish_reason,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(self.tokens),
            "cached_tokens": output.cached_tokens,
            "cached_tokens_details": None,
            "reasoning_tokens": 0,
            "num_retractions": output.num_retractions,
            "weight_version": output.weight_version,
            "weight_versions": _spans(output.version_starts, len(self.tokens)),
            "sampled_with": self._sampled_with,
            **self._logprobs(output, start),
        }
        if self.request.params.returns_top_p_sets:
            self._top_p_sets += output.top_p_sets
            meta_info |= _packed_sets(self._top_p_sets[start:])
        if counts := output.draft_counts:
            meta_info |= {
                "spec_verify_ct": counts.steps,
                "spec_num_proposed_drafts": counts.proposed,
                "spec_num_correct_drafts": counts.accepted,
                "spec_accept_rate": counts.accepted / counts.proposed,
                "spec_accept_length": 1 + counts.accepted / counts.steps,
            }
        if self.request.params.thinking_budget:
            meta_info["forced_positions"] = [*output.forced]
        if self.request.returns_hidden_states:
            meta_info |= self._states_at_the_end(output)
        if output.routes is not None:
            meta_info["routed_experts"] = base64.b64encode(output.routes).decode()
        if output.finish_reason:
            meta_info["e2e_latency"] = time.perf_counter() - self._started
        # Or an incremental stream would cost the prompt's length for each token.
        has_prompt = start == 0 or bool(output.finish_reason)
        reply: Any = {
            "prompt_ids": self.request.prompt_ids.tolist() if has_prompt else [],
            "output_ids": self.tokens[start:],
            "meta_info": meta_info,
        }
        if self._text is None:
            return reply
        if output.finish_reason:
            text, meta_info["finish_reason"] = self._text.finish(self.tokens, output.finish_reason)
        else:
            text = self._text.grow(output.tokens)
        if self._is_incremental:
            text, self._num_characters_sent = text[self._num_characters_sent :], len(text)
        return cast(Reply, {"text": text, **reply})

    def _logprobs(self, output: EngineOutput, start: int) -> dict[str, list[Any]]:
        options = self.request.logprobs
        if options is None:
            return {}
        if self._inputs is None:
            first = options.prompt_start
            scored = [] if first is None else self.request.prompt[first:].tolist()
            skipped = (first or 0) - (self.request.computed_logprobs.prompt_start or 0)
            logprobs = [None, *output.prompt_logprobs[skipped:]]
            alternatives = [None, *output.prompt_alternatives[skipped:]]
            self._inputs = self._rows("input", scored[: len(logprobs)], logprobs, alternatives)
        new = self._rows("output", output.tokens, output.logprobs, output.alternatives)
        for key, rows in new.items():
            self._outputs.setdefault(key, []).extend(rows)
        return self._inputs | {key: rows[start:] for key, rows in self._outputs.items()}

    def _rows(
        self, side: str, tokens: list[int], logprobs: list[Any], alternatives: list[Any]
    ) -> dict[str, list[Any]]:
        options, alternatives = self.request.computed_logprobs, alternatives[: len(tokens)]

        def listed(pairs: Iterable[tuple[float, int]]) -> list[Any]:
            if options.has_texts and (tokenizer := self._tokenizer):
                return [(x, token, tokenizer.decode([token], False, False)) for x, token in pairs]
            return [(logprob, token, None) for logprob, token in pairs]

        rows = {f"{side}_token_logprobs": listed(zip(logprobs, tokens, strict=False))}
        if options.top_k:
            rows[f"{side}_top_logprobs"] = [row and listed(row.top) for row in alternatives]
        if options.token_ids:
            rows[f"{side}_token_ids_logprobs"] = [row and listed(row.named) for row in alternatives]
        if options.has_entropy:
            rows[f"{side}_token_entropies"] = [row and row.entropy for row in alternatives]
        return rows

    def _states_at_the_end(self, output: EngineOutput) -> dict[str, list[Any]]:
        """As SGLang nests them: a list of the prompt's, and then each one that followed."""
        positions = (*output.prompt_alternatives, *output.alternatives)
        self._hidden_states += [each.hidden_state for each in positions]
        if not output.finish_reason:
            return {}
        states = [np.frombuffer(each, np.float32).tolist() for each in self._hidden_states]
        length = len(self.request.prompt)
        return {"hidden_states": [states[:length], *states[length:]]}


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
