"""TRL's GRPOTrainer with one added line: a small chat model learns to answer a sum and stop.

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

from sidecar.integrations.trl import use_sidecar


def sums(count: int, seed: int) -> Dataset:
    rng = random.Random(seed)
    pairs = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(count)]
    prompts = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    return Dataset.from_dict({"prompt": prompts, "answer": [str(a + b) for a, b in pairs]})


def short_and_right(
    completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
) -> list[float]:
    return [
        float(len(ids) < 12 and re.findall(r"\d+", completion[0]["content"])[-1:] == [right])
        for completion, ids, right in zip(completions, completion_ids, answer, strict=True)
    ]


def make_trainer(model: str, steps: int, seed: int, output_dir: str) -> GRPOTrainer:
    has_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir, max_steps=steps, learning_rate=2e-5, lr_scheduler_type="constant",
        per_device_train_batch_size=32, num_generations=8, max_completion_length=12, seed=seed,
        bf16=has_gpu, use_cpu=not has_gpu, logging_steps=1, save_strategy="no", report_to="none",
    )  # fmt: skip
    return GRPOTrainer(model, short_and_right, config, sums(4 * steps, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(args.model, args.steps, args.seed, output_dir)
        use_sidecar(trainer)
        trainer.train()


if __name__ == "__main__":
    main()
