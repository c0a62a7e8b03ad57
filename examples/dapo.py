"""DAPO in plain PyTorch: a small chat model learns to answer a sum and then stop.

The sampler over-samples, drops groups whose rewards are equal, and carries unfinished samples into
the next step. The loss clips higher than it clips lower, and counts each token alike.
"""

import argparse
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import sidecar
from sidecar.rollouts import Group, GroupSampler, collate, rewards_differ

GROUPS_PER_STEP, MAX_TOKENS, SOFT_MAX_TOKENS = 4, 16, 12
CLIP_LOW, CLIP_HIGH = 0.2, 0.28


def sums(seed: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)
    while True:
        a, b = rng.randint(1, 30), rng.randint(1, 30)
        yield {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}


def reward(row: dict[str, Any], reply: sidecar.Reply) -> float:
    is_right = re.findall(r"\d+", reply["text"])[-1:] == [str(row["answer"])]
    excess = max(len(reply["output_ids"]) - SOFT_MAX_TOKENS, 0)
    return is_right - excess / (MAX_TOKENS - SOFT_MAX_TOKENS)


def summed_loss(policy: Any, group: Group) -> torch.Tensor:
    batch = collate([group], device=policy.device)
    logits = policy(**batch.model_inputs(policy)).logits[:, :-1]
    mask = batch.loss_mask[:, 1:]
    logprobs = logits[mask].float().log_softmax(1).gather(1, batch.input_ids[:, 1:][mask, None])
    ratios = (logprobs[:, 0] - batch.logprobs[:, 1:][mask]).exp()  # not 1 for carried tokens
    advantages = (batch.rewards - batch.rewards.mean()) / batch.rewards.std()
    advantages = advantages[batch.rollout_ids[:, 1:][mask]]
    clipped = ratios.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH)
    return -torch.min(ratios * advantages, clipped * advantages).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to go on from")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-5, fused=True)
    saved = torch.load(args.checkpoint) if args.checkpoint and args.checkpoint.exists() else None
    if saved:
        policy.load_state_dict(saved["policy"])
        optimizer.load_state_dict(saved["optimizer"])

    params = {"n": 8, "max_new_tokens": MAX_TOKENS, "sampling_seed": args.seed}
    with (
        sidecar.Engine(policy, enable_memory_saver=True) as engine,
        GroupSampler(
            engine, sums(args.seed), params, reward=reward, keep=rewards_differ, max_staleness=1
        ) as sampler,
    ):
        if saved:
            sampler.load_state_dict(saved["sampler"])
        for step in range(saved["step"] + 1 if saved else 1, args.steps + 1):
            groups = sampler.take(GROUPS_PER_STEP, oversample=2)
            num_tokens = sum(len(reply["output_ids"]) for each in groups for reply in each.samples)
            with sampler.handover(policy):
                for group in groups:
                    (summed_loss(policy, group) / num_tokens).backward()
                torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            figures = sampler.stats() | {"truncated_share": engine.stats()["truncated_share"]}
            print(f"step {step:2}", *(f" {k} {v:.2g}" for k, v in figures.items()), flush=True)
            if args.checkpoint:
                parts = {"policy": policy, "optimizer": optimizer, "sampler": sampler}
                state = {name: each.state_dict() for name, each in parts.items()}
                torch.save(state | {"step": step}, partial := args.checkpoint.with_suffix(".part"))
                partial.replace(args.checkpoint)


if __name__ == "__main__":
    main()
