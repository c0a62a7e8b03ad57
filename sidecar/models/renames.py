"""How transformers renames a checkpoint's tensors as it loads them, from its own tables."""

from sidecar.models.layout import Renames


def transformers_renames(*keys: str) -> Renames:
    """Those under some model types or class names, and then those that hold for every model."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    tables = map(get_checkpoint_conversion_mapping, dict.fromkeys([*keys, "legacy"]))
    pairs = (
        (source, step.target_patterns[0])
        for table in tables
        for step in table or ()
        if isinstance(step, WeightRenaming)
        for source in step.source_patterns
    )
    # Some versions leave this step to the table of a submodule.
    return *pairs, (r"^model\.language_model\.model\.", "model.language_model.")
