"""GRPO over two turns: a small chat model learns to call a calculator, and to pass on its result.

The agent is an async program, so one that waits for its tool holds up no other. The trainer learns
only from the tokens that the model sampled, and not from the calculator's.
"""

import argparse
import asyncio
import random
import re
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM

import sidecar
from sidecar import lang, training
from sidecar.rollouts import GroupSampler

GROUPS_PER_STEP = 2


def factors(seed: int) -> Iterator[tuple[int, int]]:
    rng = random.Random(seed)
    while True:
        yield rng.randint(13, 99), rng.randint(13, 99)


async def calculator(call: str) -> str:
    await asyncio.sleep(0.1)  # as a sandbox or a search would
    found = re.fullmatch(r"calc\((\d{1,9}) ?\* ?(\d{1,9})\)", call.strip())
    return str(int(found[1]) * int(found[2])) if found else "error"


@lang.function
async def agent(s: lang.State, pair: tuple[int, int]) -> None:
    s += lang.system("Use the calculator.")
    s += lang.user("What is 12 times 30?") + lang.assistant("calc(12 * 30)")
    s += lang.user("Calculator: 360") + lang.assistant("360")
    s += lang.user(f"What is {pair[0]} times {pair[1]}?") + lang.assistant(lang.gen("call", 12))
    await s
    s["result"] = await calculator(s["call"])
    s += lang.user(f"Calculator: {s['result']}") + lang.assistant(lang.gen("reply", 8))


def reward(pair: tuple[int, int], s: lang.State) -> float:
    """Half for the right call, and half for the right answer."""
    return [s["result"], s["reply"].strip()].count(str(pair[0] * pair[1])) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-5, fused=True)
    params = {"n": 8, "sampling_seed": args.seed}
    with (
        sidecar.Engine(policy, enable_memory_saver=True) as engine,
        GroupSampler(engine, factors(args.seed), params, program=agent, reward=reward) as sampler,
    ):
        for step in range(1, args.steps + 1):
            groups = sampler.take(GROUPS_PER_STEP)
            with sampler.handover(policy):
                for group in groups:
                    rewards = torch.tensor(group.rewards, device=device)
                    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
                    means = torch.stack(
                        [x.mean() for x in training.logprobs(policy, group.samples)]
                    )
                    (-(advantages * means).mean() / GROUPS_PER_STEP).backward()
                torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            shown = groups[0].states[0]
            print(
                f"step {step:2}  mean_reward {sampler.stats()['mean_reward']:.2f}  "
                f"{groups[0].row} {shown['call']!r} {shown['reply']!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
