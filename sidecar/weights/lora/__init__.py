"""LoRA adapters that are served beside the weights."""
