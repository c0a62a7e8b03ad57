"""An engine for the model and the tokenizer that a trainer holds, whatever is on disk."""

from typing import Any

import torch

from sidecar.engine import Engine
from sidecar.integrations.tensor_parallel import tp_arguments
from sidecar.integrations.trl.images import may_have_images
from sidecar.models.spec import is_native
from sidecar.models.vision import VISION_FAMILIES
from sidecar.runner.precision import SCHEMES

_FOR_EXACT_BITS = {"attention_backend": "triton", "tp_size": 1}


def engine_for(trainer: Any, arguments: dict[str, Any], is_exact: bool) -> Engine:
    """Start an engine of the trainer's architecture, with random weights until the first sync."""
    model = _plain_model(trainer)
    device = trainer.accelerator.device
    defaults = {
        "device": str(device) if device.type == "cuda" else "cpu",
        "dtype": compute_dtype(trainer),
        "enable_deterministic_inference": is_exact and _can_be_exact(device, arguments),
        "enable_fp32_lm_head": getattr(trainer.args, "cast_lm_head_to_fp32", False)
        and is_native(model.config),
        "enable_memory_saver": True,
        "enable_multimodal": model.config.model_type in VISION_FAMILIES
        and is_native(model.config)
        and may_have_images(trainer),
        "load_format": "dummy",  # accelerate has yet to wrap the model, and to set its precision
        **tp_arguments(arguments.get("tp_size")),
    }
    has_own = arguments.get("tokenizer_path") or arguments.get("skip_tokenizer_init")
    tokenizer = None if has_own else trainer.processing_class
    return Engine(model, tokenizer=tokenizer, **defaults | arguments)


def compute_dtype(trainer: Any) -> torch.dtype:
    if trainer.accelerator.device.type == "cuda" and (trainer.args.bf16 or trainer.args.fp16):
        return torch.bfloat16 if trainer.args.bf16 else torch.float16
    return _plain_model(trainer).dtype


def _plain_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _can_be_exact(device: torch.device, arguments: dict[str, Any]) -> bool:
    """Whether the deterministic mode would give the bits of the training pass. With weights that
    a product unpacks it would, but it would also take away their speed."""
    scheme = SCHEMES.get(str(arguments.get("torchao_config")))
    if scheme and not scheme.quantizes_inputs:
        return False
    return device.type == "cuda" and all(
        arguments.get(name) in (None, value) for name, value in _FOR_EXACT_BITS.items()
    )
