"""An engine for the model and the tokenizer that a trainer holds, whatever is on disk."""

import tempfile
from typing import Any

import torch

from sidecar.engine import Engine
from sidecar.integrations.tensor_parallel import tp_arguments
from sidecar.integrations.trl.images import may_have_images
from sidecar.models.vision import VISION_FAMILIES
from sidecar.weights.trainer.same_model import config_of

_FOR_EXACT_BITS = {
    "attention_backend": "triton", "tp_size": 1, "speculative_eagle_topk": 1,
    "quantization": "", "torchao_config": "", "kv_cache_dtype": "auto",
}  # fmt: skip


def engine_for(trainer: Any, arguments: dict[str, Any], is_exact: bool) -> Engine:
    """Start an engine of the trainer's architecture, with random weights until the first sync."""
    model = _plain_model(trainer)
    config = config_of(model)
    vars(config).pop("quantization_config", None)  # the engine gets dequantized weights
    config.architectures = [type(model).__name__]
    device = trainer.accelerator.device
    defaults = {
        "device": str(device) if device.type == "cuda" else "cpu",
        "dtype": compute_dtype(trainer),
        "enable_deterministic_inference": is_exact and _can_be_exact(device, arguments),
        "enable_memory_saver": True,
        "enable_multimodal": config.model_type in VISION_FAMILIES and may_have_images(trainer),
        "load_format": "dummy",
        **tp_arguments(arguments.get("tp_size")),
    }
    with tempfile.TemporaryDirectory(prefix="sidecar-") as folder:
        config.save_pretrained(folder)
        trainer.processing_class.save_pretrained(folder)
        return Engine(folder, **defaults | arguments)


def compute_dtype(trainer: Any) -> torch.dtype:
    if trainer.accelerator.device.type == "cuda" and (trainer.args.bf16 or trainer.args.fp16):
        return torch.bfloat16 if trainer.args.bf16 else torch.float16
    return _plain_model(trainer).dtype


def _plain_model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _can_be_exact(device: torch.device, arguments: dict[str, Any]) -> bool:
    """Whether the deterministic mode would give the bits of the training pass."""
    return device.type == "cuda" and all(
        arguments.get(name) in (None, value) for name, value in _FOR_EXACT_BITS.items()
    )
