"""Decides whether a draft head is trained, and how much memory that takes."""

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.mlp import MLP
from sidecar.models.drafts.mtp import NEW_HEAD
from sidecar.models.drafts.spec import DraftSpec

TRAINED_DEPTH = 3  # what the head learns there serves deeper drafts too
BATCH_TOKENS = {"cuda": 2048, "cpu": 256}
LOGIT_ROWS = 1024
_DEFAULT_SHARE = 0.05
_BYTES_PER_PARAMETER = 20  # a master, a momentum, and a copy and a gradient in two dtypes


def is_ours(head: DraftSpec) -> bool:
    """Whether the engine made it, now or before it was saved."""
    return head.hf_config.architectures == [NEW_HEAD]


def why_untrainable(config: EngineConfig, head: DraftSpec) -> str | None:
    if config.disable_radix_cache:
        return "a head learns from cached rollouts, and disable_radix_cache keeps none"
    for layer in head.architecture.layers:
        is_plain = all(
            isinstance(block, MLP | Attention)
            and not (isinstance(block, Attention) and (block.has_sinks or block.score_softcap))
            and not output_norm
            for _, block, output_norm in layer.sublayers
        )
        if not is_plain:
            return "the engine trains only heads with plain attention and a dense MLP"
    return None


def training_share(config: EngineConfig, head: DraftSpec) -> float:
    share, obstacle = config.speculative_training_share, why_untrainable(config, head)
    if share is None:
        is_stuck = obstacle and config.speculative_draft_model_path  # it drafts as it was saved
        share = _DEFAULT_SHARE if is_ours(head) and not is_stuck else 0.0
    if share and obstacle:
        raise ConfigError(f"speculative_training_share is {share}, but {obstacle}")
    return share


def training_bytes(head: DraftSpec, device_type: str, itemsize: int) -> int:
    """An upper bound at the peak of a step."""
    tokens = BATCH_TOKENS[device_type]
    per_row = 3 * head.activation_width + 12 * head.hidden_size + TRAINED_DEPTH * tokens
    values = TRAINED_DEPTH * tokens * per_row + 5 * min(LOGIT_ROWS, tokens) * head.vocab_size
    return _BYTES_PER_PARAMETER * head.layout.numel + values * itemsize
