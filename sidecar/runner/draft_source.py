"""Finds the draft head that the arguments mean: its spec, and the files with its weights."""

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError
from sidecar.models.drafts import mtp
from sidecar.models.drafts.eagle import eagle_spec
from sidecar.models.drafts.eagle3 import eagle3_spec, is_eagle3
from sidecar.models.drafts.spec import FORMAT_KEY, FORMAT_VERSION, DraftSpec
from sidecar.models.spec import DecoderShape
from sidecar.weights.checkpoint.draft_checkpoint import DraftCheckpoint


def find_head(
    config: EngineConfig, target: DecoderShape
) -> tuple[DraftSpec, DraftCheckpoint | None]:
    """There are no files for a new head, nor with the load format "dummy"."""
    if not (path := config.speculative_draft_model_path):
        return _own_head(config, target)
    checkpoint = DraftCheckpoint(path, config.speculative_draft_model_revision)
    stated = checkpoint.config
    files = None if config.speculative_draft_load_format == "dummy" else checkpoint
    if (version := stated.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise ConfigError(
            f"{path!r} has {FORMAT_KEY} {version!r:.40}, and this sidecar reads {FORMAT_VERSION}"
        )
    if (kind := stated.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ConfigError(f"of speculators' models, only eagle3 is supported, not {kind!r:.40}")
    if config.speculative_algorithm == "EAGLE3":
        return eagle3_spec(stated, files.names if files else None, target), files
    if is_eagle3(stated):
        raise ConfigError(f'{path!r} is an EAGLE-3 head; pass speculative_algorithm="EAGLE3"')
    if mtp.is_new_head(stated):
        return mtp.new_head_spec(stated, target), files
    if files.mtp_prefix if files else mtp.states_mtp(stated):
        return mtp.mtp_spec(target, files.mtp_prefix if files else None), files
    if config.speculative_algorithm == "NEXTN":
        raise ConfigError(f"NEXTN needs an MTP layer, and {path!r} has none")
    return eagle_spec(stated, target), files


def _own_head(
    config: EngineConfig, target: DecoderShape
) -> tuple[DraftSpec, DraftCheckpoint | None]:
    """A config may state an MTP layer that transformers dropped when it saved the weights."""
    must_be_mtp = config.speculative_algorithm == "NEXTN"
    if config.speculative_draft_load_format == "dummy":
        if must_be_mtp or mtp.states_mtp(target.hf_config.to_dict()):
            return mtp.mtp_spec(target, None), None
    elif must_be_mtp or mtp.has_mtp_family(target.hf_config):
        mtp.require_mtp_family(target.hf_config)
        files = DraftCheckpoint(
            config.model_path, config.revision, overrides=config.model_overrides
        )
        if files.mtp_prefix:
            return mtp.mtp_spec(target, files.mtp_prefix), files
    if must_be_mtp:
        raise ConfigError(
            "NEXTN needs an MTP layer, and the model's files have none: transformers drops it. "
            "Pass the published model as speculative_draft_model_path, or pass "
            'speculative_algorithm="EAGLE" for a new head'
        )
    return mtp.new_head_spec(mtp.new_head_config(target), target), None
