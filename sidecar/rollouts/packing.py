"""Finds out by a trial whether a trainer's model keeps packed rollouts apart.

That depends on its family, its kernels and the version of transformers, and no attribute tells.
"""

from typing import Any

import torch

from sidecar.errors import RequestError
from sidecar.models.agreement import agree
from sidecar.models.meta_model import text_model
from sidecar.weights.trainer.same_model import path_to_model

_TOKENS = 4


def check_packing(root: torch.nn.Module, device: torch.device) -> None:
    """The first call for a model runs three short passes, so a sharded one's ranks all make it."""
    model: Any = path_to_model(root)[-1]
    verdicts = vars(model).setdefault("_sidecar_packing", {})
    if (attention := model.config._attn_implementation) not in verdicts:
        # Rounding could hide what a recurrent layer's convolution carries over.
        convolves = any(isinstance(x, torch.nn.Conv1d) for x in text_model(model).modules())
        verdicts[attention] = not convolves and _keeps_rollouts_apart(root, device)
    if not verdicts[attention]:
        raise RequestError(
            f"this {model.config.model_type} model computes a packed rollout otherwise than alone; "
            "collate without packed=True, or use sidecar.training.logprobs"
        )


@torch.no_grad()
def _keeps_rollouts_apart(root: torch.nn.Module, device: torch.device) -> bool:
    positions = torch.arange(_TOKENS, device=device)

    def last_states(ids: torch.Tensor, **options: Any) -> torch.Tensor:
        output = root(input_ids=ids[None], output_hidden_states=True, use_cache=False, **options)
        return output.hidden_states[-1][..., -_TOKENS:, :].flatten(0, -2)

    ids, twice = positions + 5, positions.repeat(1, 2)
    modes = {each: each.training for each in root.modules()}
    try:
        for each in modes:  # so that nothing drops out
            each.training = False
        one, other = (last_states(torch.cat([ids + x, ids]), position_ids=twice) for x in (10, 20))
        alone = last_states(ids)
    finally:
        for each, mode in modes.items():
            each.training = mode
    # At one length even rounding is the same, unless experts get other shares of the tokens.
    has_experts = any("expert" in name for name, _ in root.named_parameters())
    is_apart = agree(one, other, torch.bfloat16 if has_experts else torch.float32)
    return is_apart and agree(one, alone, torch.bfloat16)
