"""Parameter names, without what a trainer's wrappers add to them."""

_WRAPPER_MODULES = {
    "module",  # DDP, DeepSpeed
    "_orig_mod",  # torch.compile
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "base_layer",  # PEFT
    "pretrained_model",  # value-head wrappers
}


def bare_name(name: str) -> str:
    kept = ".".join(step for step in name.split(".") if step not in _WRAPPER_MODULES)
    return kept.removeprefix("base_model.model.")


def is_derived(name: str) -> bool:
    """Old checkpoints store the rope frequencies, which follow from the config."""
    return name.endswith("rotary_emb.inv_freq")
