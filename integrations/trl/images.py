"""The images of TRL's prompts, and what a trainer's model needs to see them."""

from typing import Any

import torch

# What TRL hands to the models that the engine runs.
_MODEL_INPUTS = ("pixel_values", "image_grid_thw", "image_sizes", "mm_token_type_ids")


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
    if "image_grid_thw" in processed:  # M-RoPE
        processed["mm_token_type_ids"] = (ids == processor.image_token_id).long()
    return model_inputs(trainer, processed)
