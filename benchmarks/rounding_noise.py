"""How far a tiny optimizer step moves the training pass's logprobs, in fp32, bf16 and FP8.

The step is on one prompt's samples, and the others' are scored. In fp32 the move is the policy's
own. What a lower precision adds is rounding, which PPO's ratio and a KL term take for a change.
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import sidecar
from sidecar import training

PROMPTS = ["Ice is", "The history of Rome began when", "To bake bread, you first", "def sort(x):"]
SAMPLING = {"n": 4, "max_new_tokens": 64, "sampling_seed": 0}
PASSES: dict[str, dict[str, Any]] = {
    "fp32": {"precision": {}},
    "bf16": {"precision": {}, "dtype": torch.bfloat16},
    "FP8": {},
}
CLIP = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rate", type=float, default=1e-6)
    args = parser.parse_args()

    with sidecar.Engine(args.model, quantization="fp8", kv_cache_dtype="fp8_e4m3") as engine:
        rollouts = engine.generate(PROMPTS, SAMPLING)
    trained, others = rollouts[: SAMPLING["n"]], rollouts[SAMPLING["n"] :]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)

    @torch.no_grad()
    def scored(name: str) -> torch.Tensor:
        return torch.cat(training.logprobs(policy, others, **PASSES[name]))

    before = {name: scored(name) for name in PASSES}
    rows = training.logprobs(policy, trained)
    torch.stack([(-1) ** place * row.sum() for place, row in enumerate(rows)]).sum().backward()
    torch.optim.AdamW(policy.parameters(), args.rate).step()
    for name, old in before.items():
        moves = scored(name) - old
        k3, is_clipped = moves.expm1() - moves, moves.expm1().abs() > CLIP
        print(
            f"{name}: {len(moves)} tokens move by {moves.abs().mean():.2g} nats; "
            f"k3 is {k3.mean():.2g}, and {is_clipped.float().mean():.0%} are past the clip"
        )


if __name__ == "__main__":
    main()
