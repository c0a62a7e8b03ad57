"""`--engine transformers`: its `generate`, behind the few methods that the benchmarks call."""

from typing import Any

import torch
import transformers

from sidecar.errors import ConfigError

_FORWARDED_PARAMS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_STOP_PARAMS = ("max_new_tokens", "ignore_eos", "stop_token_ids")


class TransformersEngine:
    """A baseline that pads requests into batches, and runs each batch to its longest answer."""

    def __init__(self, model: Any, eos_ids: set[int], max_total_tokens: int | None) -> None:
        self._model, self._eos_ids, self._max_tokens = model, eos_ids, max_total_tokens
        model.generation_config = transformers.GenerationConfig()  # not the checkpoint's defaults

    def generate(
        self, input_ids: list[list[int]], sampling_params: list[dict], **_: bool
    ) -> list[Any]:
        """Requests may differ in their prompt and `max_new_tokens` only. All get logprobs."""
        params, caps = sampling_params[0], [each["max_new_tokens"] for each in sampling_params]
        if unknown := params.keys() - {*_FORWARDED_PARAMS, *_STOP_PARAMS}:
            raise ConfigError(f"--engine transformers has no sampling parameter {min(unknown)}")
        row_tokens = max(map(len, input_ids)) + max(caps)
        rows = max(self._max_tokens // row_tokens, 1) if self._max_tokens else len(caps)
        batches = [slice(start, start + rows) for start in range(0, len(caps), rows)]
        return [r for each in batches for r in self._batch(input_ids[each], caps[each], params)]

    def flush_cache(self) -> None:
        """Nothing is kept between calls."""

    def get_server_info(self) -> dict[str, Any]:
        return {"max_total_num_tokens": self._max_tokens}

    def _batch(self, prompts: list[list[int]], caps: list[int], params: dict) -> list[Any]:
        width, device = max(map(len, prompts)), self._model.device
        # Padding with a token of the prompt leaves the repetition penalty as it is.
        ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        stops = set(params.get("stop_token_ids") or ())
        stops |= set() if params.get("ignore_eos") else self._eos_ids
        stop_ids = torch.tensor(sorted(stops), dtype=torch.long, device=device)
        lengths = torch.tensor(caps, device=device)
        is_greedy = params.get("temperature", 1) < 1e-6
        temperature = 1 if is_greedy else params.get("temperature", 1)
        logits: list[torch.Tensor] = []
        logprobs: list[torch.Tensor] = []

        def has_ended(so_far: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            scaled = (logits.pop().float() / temperature).log_softmax(1)
            logprobs.append(scaled.gather(1, so_far[:, -1:]))
            has_stopped = (so_far[:, -1:] == stop_ids).any(1)
            lengths.copy_(torch.where(has_stopped, lengths.clamp(max=len(logprobs)), lengths))
            return lengths <= len(logprobs)

        options = {key: float(params[key]) for key in _FORWARDED_PARAMS if key in params}
        options["top_k"] = max(params.get("top_k", 0), 0)
        if is_greedy:
            options = {key: options[key] for key in options.keys() & {"repetition_penalty"}}
        # `output_logits` would keep every step's logits until the end.
        with self._model.register_forward_hook(lambda _, __, out: logits.append(out.logits[:, -1])):
            output = self._model.generate(
                input_ids=ids, attention_mask=mask, do_sample=not is_greedy, use_cache=True,
                max_new_tokens=max(caps), eos_token_id=None, stopping_criteria=[has_ended],
                **options,
            )  # fmt: skip
        columns = torch.cat(logprobs, 1).tolist(), output[:, width:].tolist(), lengths.tolist()
        return [
            {"meta_info": {"output_token_logprobs": list(zip(values[:n], tokens[:n], strict=True))}}
            for values, tokens, n in zip(*columns, strict=True)
        ]
