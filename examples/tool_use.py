"""GRPO over two turns: a small chat model learns to call a calculator, and to pass on its result.

The trainer learns only from the tokens that the model sampled, and not from the calculator's.
It needs the `trl` extra.
"""

import argparse
import random
import re
import tempfile
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import sidecar
from sidecar import lang
from sidecar.integrations.trl import make_rollout_func


def calculator(call: str) -> int | None:
    found = re.fullmatch(r"calc\((\d{1,9}) ?\* ?(\d{1,9})\)", call.strip())
    return found and int(found[1]) * int(found[2])


@lang.function
def solve(s: lang.State, question: str) -> dict[str, Any]:
    s += lang.system("Use the calculator.")
    s += lang.user("What is 12 times 30?") + lang.assistant("calc(12 * 30)")
    s += lang.user("Calculator: 360") + lang.assistant("360")
    s += lang.user(question) + lang.assistant(lang.gen("call", max_tokens=12))
    result = calculator(s["call"])
    s += lang.user(f"Calculator: {'error' if result is None else result}")
    s += lang.assistant(lang.gen("reply", max_tokens=8))
    return {"result": result, "reply": s["reply"]}


def called_right(result: list[int | None], product: list[int], **_: Any) -> list[float]:
    return [float(ours == right) for ours, right in zip(result, product, strict=True)]


def answered_right(reply: list[str], product: list[int], **_: Any) -> list[float]:
    return [float(ours.strip() == str(right)) for ours, right in zip(reply, product, strict=True)]


def products(count: int, seed: int) -> Dataset:
    rng = random.Random(seed)
    pairs = [(rng.randint(13, 99), rng.randint(13, 99)) for _ in range(count)]
    questions = [f"What is {a} times {b}?" for a, b in pairs]
    return Dataset.from_dict({"prompt": questions, "product": [a * b for a, b in pairs]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    with (
        sidecar.Engine(args.model, enable_memory_saver=True) as engine,
        tempfile.TemporaryDirectory() as output_dir,
    ):
        config = GRPOConfig(
            output_dir, max_steps=args.steps, learning_rate=2e-5, lr_scheduler_type="constant",
            per_device_train_batch_size=16, num_generations=8, seed=args.seed, bf16=has_gpu,
            use_cpu=not has_gpu, logging_steps=1, save_strategy="no", report_to="none",
        )  # fmt: skip
        GRPOTrainer(
            args.model, [called_right, answered_right], config, products(2 * args.steps, args.seed),
            rollout_func=make_rollout_func(engine, program=solve),
        ).train()  # fmt: skip


if __name__ == "__main__":
    main()
