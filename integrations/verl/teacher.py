"""What verl's distillation asks of a teacher: logprobs of a given sequence, in vLLM's shape."""

from typing import Any

from verl.workers.config import DistillationTeacherModelConfig


def prompt_logprobs(meta_info: dict[str, Any], top_k: int) -> dict[str, list[list[Any]]]:
    """Row `i` has the token after position `i`, or its `top_k` likeliest. The last is filler."""
    own = [[each] for each in meta_info["input_token_logprobs"]]
    rows = [*(meta_info["input_top_logprobs"] if top_k else own)[1:], [(0.0, 0)] * (top_k or 1)]
    return {
        "prompt_logprobs": [[each[0] for each in row] for row in rows],
        "prompt_ids": [[each[1] for each in row] for row in rows],
    }


def allow_top_k() -> None:
    """verl's config refuses a top-k loss unless it knows the teacher's engine, and has no hook."""
    check = DistillationTeacherModelConfig._validate_topk_logprobs

    def check_unless_ours(self: Any, use_topk: bool, topk: int | None) -> None:
        if self.inference.name != "sidecar" or topk is None:
            check(self, use_topk, topk)

    DistillationTeacherModelConfig._validate_topk_logprobs = check_unless_ours
