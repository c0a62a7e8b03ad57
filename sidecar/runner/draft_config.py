"""Checks the arguments of speculative decoding, and fills in their defaults."""

from typing import NamedTuple

from sidecar.config import MAX_DRAFT_TOKENS, EngineConfig
from sidecar.errors import ConfigError
from sidecar.models.drafts.spec import DraftSpec
from sidecar.models.encoder import EncoderSpec
from sidecar.models.hf_config import Spec
from sidecar.runner.draft_source import find_head
from sidecar.weights.checkpoint.reader import Checkpoint

_NGRAM_TOKENS, _NGRAM_CAPACITY = 8, 10_000_000


class DraftConfig(NamedTuple):
    """How large drafts may be, and what makes them: n-grams, or a `head`."""

    max_nodes: int  # drafted tokens of one request in one step
    is_adaptive: bool
    ngram_capacity: int = 0
    head: DraftSpec | None = None
    checkpoint: Checkpoint | None = None  # without one, the head starts with random weights
    max_depth: int = 0
    branches: int = 1


def resolve_draft_config(config: EngineConfig, spec: Spec, backend: str) -> DraftConfig | None:
    if not config.speculative_algorithm:
        return None
    if isinstance(spec, EncoderSpec) or spec.task.kind != "generate":
        raise ConfigError("speculative_algorithm needs a model that generates")
    num_tokens = config.speculative_num_draft_tokens
    is_adaptive = not config.disable_adaptive_speculation
    if config.speculative_algorithm == "NGRAM":
        capacity = config.speculative_ngram_capacity
        capacity = _NGRAM_CAPACITY if capacity is None else capacity
        return DraftConfig((num_tokens or _NGRAM_TOKENS) - 1, is_adaptive, capacity)

    head, checkpoint = find_head(config, spec)
    depth, branches = config.speculative_num_steps or 3, config.speculative_eagle_topk or 1
    most = branches + (depth - 1) * branches**2
    max_nodes = min(num_tokens - 1 if num_tokens else max(depth, 2 * branches - 1), most)
    windows = [each for each in (*spec.windows, *head.windows) if each]
    obstacles = {
        "tp_size=1": config.tp_size > 1,
        f"(speculative_num_steps - 1) * speculative_eagle_topk of at most {MAX_DRAFT_TOKENS}":
            (depth - 1) * branches > MAX_DRAFT_TOKENS,
        "speculative_eagle_topk within the vocabulary": branches > spec.vocab_size,
        "another attention_backend than FlashInfer": backend == "flashinfer",
        "speculative_eagle_topk=1 in the deterministic mode, as a tree moves its keys":
            branches > 1 and config.enable_deterministic_inference,
        "speculative_eagle_topk=1 with recurrent layers, whose states cannot branch":
            branches > 1 and bool(spec.recurrent_specs),
        "fewer steps than a sliding window has tokens": any(each <= depth for each in windows),
    }  # fmt: skip
    for need, is_missing in obstacles.items():
        if is_missing:
            raise ConfigError(f"{config.speculative_algorithm} needs {need}")
    return DraftConfig(max_nodes, is_adaptive, 0, head, checkpoint, depth, branches)
