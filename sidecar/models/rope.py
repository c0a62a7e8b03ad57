"""The table of rotary angles."""

import torch

from sidecar.models.spec import ModelSpec


def rope_table(spec: ModelSpec, num_positions: int, dtype: torch.dtype) -> torch.Tensor:
    """Cosines and then sines for each position, rounded to `dtype` as the trainer's are."""
    rope = spec.hf_config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.hf_config)
    angles = torch.arange(num_positions, dtype=torch.float32)[:, None] * frequencies
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).to(dtype)
