"""TRL's GRPOTrainer with LoRA, and a sentiment classifier in a second engine as the reward.

It needs the `trl` extra and `peft`.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import sidecar
from sidecar.integrations.trl import make_reward_func, use_sidecar

PROMPTS = ["This film is", "I thought the acting was", "The plot was", "Overall, the movie felt"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--reward-model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    with sidecar.Engine(args.reward_model) as judge, tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            output_dir, max_steps=args.steps, learning_rate=1e-3, lr_scheduler_type="constant",
            per_device_train_batch_size=32, num_generations=8, max_completion_length=10,
            bf16=has_gpu, use_cpu=not has_gpu, logging_steps=1, save_strategy="no",
            report_to="none",
        )  # fmt: skip
        trainer = GRPOTrainer(
            args.model,
            make_reward_func(judge, label="POSITIVE", name="sentiment"),
            config,
            Dataset.from_dict({"prompt": PROMPTS * args.steps}),
            peft_config=LoraConfig(r=8, target_modules="all-linear"),
        )
        use_sidecar(trainer)
        trainer.train()


if __name__ == "__main__":
    main()
