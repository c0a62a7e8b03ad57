"""The images of TRL's prompts, and what a trainer's model needs to see them."""

import re
from typing import Any

import torch
from transformers import ProcessorMixin

# What TRL hands to the models that the engine runs.
_MODEL_INPUTS = (
    "pixel_values",
    "image_grid_thw",
    "image_sizes",
    "mm_token_type_ids",
    "token_type_ids",
    "image_position_ids",
)


def may_have_images(trainer: Any) -> bool:
    """False if the trainer's datasets have no field that could hold one, and it has no tools."""
    if not isinstance(trainer.processing_class, ProcessorMixin):
        return False
    held_out = trainer.eval_dataset
    datasets = [
        trainer.train_dataset,
        *(held_out.values() if isinstance(held_out, dict) else [held_out]),
    ]
    schemas = [getattr(each, "features", None) for each in datasets if each is not None]
    has_tools = getattr(trainer, "tools", None) or getattr(trainer, "environment_factories", None)
    return bool(has_tools or not all(schemas) or re.search("image|json", str(schemas).lower()))


def images_in(conversation: list[dict[str, Any]]) -> list[Any]:
    lists = (each["content"] for each in conversation if isinstance(each.get("content"), list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def model_inputs(trainer: Any, processed: Any) -> dict[str, torch.Tensor]:
    """Of a processor's output, what goes to the model beside the ids."""
    device = trainer.accelerator.device
    return {name: processed[name].to(device) for name in _MODEL_INPUTS if name in processed}


def inputs_for_sequence(trainer: Any, ids: torch.Tensor, images: Any) -> dict[str, torch.Tensor]:
    """The model's image inputs for one row of `ids`, whose placeholders are expanded."""
    if not images:
        return {}
    processor = trainer.processing_class
    loaded = processor.image_processor.fetch_images(images)  # a dataset may give paths
    processed = dict(processor.image_processor(images=[loaded], return_tensors="pt"))
    if "num_crops" in processed:  # Gemma 3's image tokens see each other
        processed["token_type_ids"] = (ids == processor.tokenizer.image_token_id).long()
    if "image_grid_thw" in processed or "image_position_ids" in processed:  # M-RoPE, or Gemma 4
        processed["mm_token_type_ids"] = (ids == processor.image_token_id).long()
    return model_inputs(trainer, processed)
