"""Checks the arguments of speculative decoding, and fills in their defaults."""

from typing import NamedTuple

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError
from sidecar.models.drafts.spec import DraftSpec
from sidecar.models.encoder import EncoderSpec
from sidecar.models.hf_config import Spec
from sidecar.runner.draft_source import find_head
from sidecar.runner.draft_training import training_share
from sidecar.weights.checkpoint.reader import Checkpoint

_NGRAM_TOKENS, _NGRAM_CAPACITY = 8, 10_000_000
_ADAPTIVE_STEPS, _FIXED_STEPS = 5, 3


class DraftConfig(NamedTuple):
    """How large drafts may be, and what makes them: n-grams, or a `head`."""

    max_size: int  # drafted tokens of one request in one step
    is_adaptive: bool
    ngram_capacity: int = 0
    head: DraftSpec | None = None
    checkpoint: Checkpoint | None = None  # without one, the head starts with random weights
    training_share: float = 0.0  # of the time, for the head to learn in
    has_head_elsewhere: bool = False  # on the other ranks than rank 0, which only verify drafts


def resolve_draft_config(
    config: EngineConfig, spec: Spec, backend: str, rank: int
) -> DraftConfig | None:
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

    if backend == "flashinfer":
        raise ConfigError(
            f"{config.speculative_algorithm} needs another attention_backend than FlashInfer"
        )
    depth = config.speculative_num_steps or (_ADAPTIVE_STEPS if is_adaptive else _FIXED_STEPS)
    size = min(depth, num_tokens - 1) if num_tokens else depth
    if rank:
        return DraftConfig(size, is_adaptive, has_head_elsewhere=True)
    head, checkpoint = find_head(config, spec)
    return DraftConfig(size, is_adaptive, 0, head, checkpoint, training_share(config, head))
