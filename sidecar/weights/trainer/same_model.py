"""Refuses a trainer's module that computes something other than its weights and config say."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from sidecar.errors import ConfigError
from sidecar.weights.trainer.autocast_watch import is_model
from sidecar.weights.trainer.shards import submodules

_TOLERANCE = 1e-5  # devices differ in the last bits of a power; 16 bits differ by far more


def as_computed(config: Any) -> Any:
    """A model's config without what its attention leaves out: sdpa has no soft cap."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    if getattr(text, "attn_logit_softcapping", None) and text._attn_implementation == "sdpa":
        config = copy.deepcopy(config)
        config.get_text_config().attn_logit_softcapping = None
    return config


def config_of(model: Any) -> Any:
    """A copy of its config, as the model computes. An adapter on either side unties the head."""
    config = copy.deepcopy(as_computed(model.config))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    are_plain = isinstance(embedding, torch.nn.Embedding) and isinstance(head, torch.nn.Linear)
    config.tie_word_embeddings = are_plain and embedding.weight is head.weight
    return config


def path_to_model(root: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules from `root` down to the one model of transformers' within it."""
    path = [root]
    while not is_model(path[-1]):
        holders = [each for each in path[-1].children() if any(map(is_model, each.modules()))]
        if len(holders) != 1:
            raise ConfigError(
                f"the {type(root).__name__} holds {len(holders)} models of transformers'; pass "
                "the one that is the policy"
            )
        path += holders
    return path


def device_of(parameter: Any) -> torch.device:
    """Where it is computed with. FSDP2 may keep its shard on the host."""
    mesh = getattr(parameter, "device_mesh", None)
    is_offloaded = mesh is not None and mesh.device_type == "cuda" and parameter.is_cpu
    return torch.device("cuda", torch.cuda.current_device()) if is_offloaded else parameter.device


def check_soft_cap(ours: Any, theirs: Any) -> None:
    has_cap = getattr(ours.get_text_config(), "attn_logit_softcapping", None)
    if has_cap and as_computed(theirs) is not theirs:
        raise ConfigError(
            "the model's sdpa attention leaves out attn_logit_softcapping, and the engine applies "
            'it. Load the model with attn_implementation="eager", or start the engine with '
            'json_model_override_args={"attn_logit_softcapping": None}'
        )


def check_buffers(model: Any, path: str) -> None:
    """No update carries rope's frequencies or the like, so they must be those of the config."""
    for module in (each for each in submodules(model) if each._non_persistent_buffers_set):
        for buffer in _changed_buffers(model, module):
            named = model.named_modules(prefix=path.removesuffix("."))
            name = next(name for name, each in named if each is module)
            raise ConfigError(
                f"{name}.{buffer} is not what the model's config gives. A cast of the whole model, "
                "such as model.to(torch.bfloat16), rounds it and so turns far positions by wrong "
                "angles. Load the model with dtype=torch.bfloat16 instead; under FSDP1, leave "
                "buffer_dtype unset"
            )


def _changed_buffers(model: Any, module: Any) -> Iterator[str]:
    if module._parameters or module._modules:
        return
    held = {
        name: buffer
        for name, buffer in module._buffers.items()
        if name.endswith("inv_freq") and buffer is not None and not buffer.is_meta
    }
    if "original_inv_freq" in held and getattr(module, "rope_type", "") in ("dynamic", "longrope"):
        del held["inv_freq"]  # it follows the length of the last sequence
    if not held:
        return
    fresh = copy.copy(module)
    fresh._buffers = {
        name: torch.full(buffer.shape, torch.nan, device="cpu")
        for name, buffer in module._buffers.items()
        if buffer is not None
    }
    if initialize := getattr(model, "_init_weights", None):
        initialize(fresh)
    for name, buffer in held.items():
        # Code that transformers does not know leaves NaN, which is greater than nothing.
        expected = fresh._buffers[name]
        if ((buffer.cpu() - expected).abs() > _TOLERANCE * expected.abs()).any():
            yield name
