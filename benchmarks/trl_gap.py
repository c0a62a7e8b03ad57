"""The largest and the mean logprob gap at each step of `examples/trl_grpo.py`'s task, in bf16."""

import argparse
import tempfile
from typing import Any

import peft
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from examples.trl_grpo import short_and_right, sums
from sidecar.integrations.trl import use_sidecar


@torch.no_grad()
def gaps(model: Any, reply: Any) -> torch.Tensor:
    ids = torch.tensor([reply["prompt_ids"] + reply["output_ids"]], device=model.device)
    start = len(reply["prompt_ids"])
    logprobs = model(ids, use_cache=False).logits[0, start - 1 : -1].float().log_softmax(1)
    sampled = torch.tensor([row[0] for row in reply["meta_info"]["output_token_logprobs"]])
    return (logprobs.gather(1, ids[0, start:, None])[:, 0].cpu() - sampled).abs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rate", type=float, default=2e-5)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--dtype", default="float32", help="of the trainer's weights")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            output_dir, max_steps=args.steps, learning_rate=args.rate, lr_scheduler_type="constant",
            per_device_train_batch_size=32, num_generations=8, max_completion_length=12, seed=0,
            bf16=True, use_cpu=not torch.cuda.is_available(), logging_steps=1, save_strategy="no",
            report_to="none", disable_tqdm=True, model_init_kwargs={"dtype": args.dtype},
        )  # fmt: skip
        adapter = peft.LoraConfig(r=8, target_modules="all-linear") if args.lora else None
        dataset = sums(4 * args.steps, 0)
        trainer = GRPOTrainer(args.model, short_and_right, config, dataset, peft_config=adapter)
        trainer.remove_callback(transformers.PrinterCallback)
        engine = use_sidecar(trainer, exact=False, max_total_tokens=8192, max_running_requests=32)
        generate, steps = engine.generate, []

        def measuring(*arguments: Any, **options: Any) -> Any:
            replies = generate(*arguments, **options)
            steps.append(torch.cat([gaps(trainer.model, reply) for reply in replies]))
            return replies

        engine.generate = measuring
        trainer.train()
    rewards = [each["reward"] for each in trainer.state.log_history if "reward" in each]
    for number, (reward, gap) in enumerate(zip(rewards, steps, strict=True), 1):
        print(f"step {number:2}  reward {reward:.2f}  gap {gap.max():.2f}, mean {gap.mean():.3f}")


if __name__ == "__main__":
    main()
