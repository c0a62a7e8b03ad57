"""An engine for the model and the tokenizer that a trainer holds, whatever is on disk."""

import copy
import tempfile
from typing import Any

import torch

from sidecar.engine import Engine
from sidecar.integrations.tensor_parallel import tp_arguments
from sidecar.weights.trainer.same_model import as_computed


def engine_for(trainer: Any, arguments: dict[str, Any]) -> Engine:
    """Start an engine of the trainer's architecture, with random weights until the first sync."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = copy.deepcopy(as_computed(model.config))
    vars(config).pop("quantization_config", None)  # the engine gets dequantized weights
    config.tie_word_embeddings = _is_tied(model)
    config.architectures = [type(model).__name__]
    device = trainer.accelerator.device
    defaults = {
        "device": str(device) if device.type == "cuda" else "cpu",
        "dtype": _compute_dtype(trainer, model),
        "enable_memory_saver": True,
        "load_format": "dummy",
        **tp_arguments(arguments.get("tp_size")),
    }
    with tempfile.TemporaryDirectory(prefix="sidecar-") as folder:
        config.save_pretrained(folder)
        trainer.processing_class.save_pretrained(folder)
        return Engine(folder, **defaults | arguments)


def _is_tied(model: Any) -> bool:
    """An adapter on either side unties them, whatever the config says."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    are_plain = isinstance(embedding, torch.nn.Embedding) and isinstance(head, torch.nn.Linear)
    return are_plain and embedding.weight is head.weight


def _compute_dtype(trainer: Any, model: Any) -> torch.dtype:
    if trainer.accelerator.device.type == "cuda" and (trainer.args.bf16 or trainer.args.fp16):
        return torch.bfloat16 if trainer.args.bf16 else torch.float16
    return model.dtype
