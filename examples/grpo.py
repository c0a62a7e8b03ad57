"""GRPO in plain PyTorch: a small chat model learns to answer a sum and then stop.

Each step generates with the engine, and trains within `handover`, which lends the engine's memory
and then takes the new weights. The trainer's logprobs come from the engine's own forward pass. It
runs on a GPU if there is one, and else on the CPU.
"""

import argparse
import random
import re
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import sidecar
from sidecar import training

PROMPTS_PER_STEP = 4
SAMPLING = {"n": 8, "temperature": 1.0, "max_new_tokens": 12}

Rollout = dict[str, Any]


def reward(rollout: Rollout, answer: int) -> float:
    has_stopped = rollout["meta_info"]["finish_reason"]["type"] == "stop"
    return float(has_stopped and re.findall(r"\d+", rollout["text"])[-1:] == [str(answer)])


def accumulate_gradients(
    policy: Any, group: list[Rollout], rewards: torch.Tensor, dtype: torch.dtype
) -> float:
    """Push up the samples that beat their group. Return the engine's largest logprob error."""
    logprobs = training.logprobs(policy, group, dtype=dtype)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    loss = -advantages.to(policy.device) @ torch.stack([row.mean() for row in logprobs])
    (loss / (len(group) * PROMPTS_PER_STEP)).backward()
    sampled = [row[0] for each in group for row in each["meta_info"]["output_token_logprobs"]]
    return (torch.cat(logprobs).detach().cpu() - torch.tensor(sampled)).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-5, fused=True)
    rng = random.Random(args.seed)

    with sidecar.Engine(
        args.model, enable_memory_saver=True, random_seed=args.seed,
        enable_deterministic_inference=device == "cuda",  # for the training pass's very bits
    ) as engine:  # fmt: skip
        tokenizer, dtype = engine.get_tokenizer(), getattr(torch, engine.get_server_info()["dtype"])
        for step in range(1, args.steps + 1):
            started = time.perf_counter()
            sums = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(PROMPTS_PER_STEP)]
            chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
            rollouts = engine.generate(None, SAMPLING, prompts, return_logprob=True)

            total_reward = gap = 0.0
            with engine.handover(policy):
                for index, (a, b) in enumerate(sums):
                    group = rollouts[index * SAMPLING["n"] :][: SAMPLING["n"]]
                    rewards = torch.tensor([reward(rollout, a + b) for rollout in group])
                    total_reward += rewards.sum().item()
                    gap = max(gap, accumulate_gradients(policy, group, rewards, dtype))
                torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

            print(
                f"step {step:2}  reward {total_reward / len(rollouts):.2f}  "
                f"logprob gap {gap:.2g}  {time.perf_counter() - started:4.1f} s  "
                f"{chats[0][0]['content']} {rollouts[0]['text']!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
