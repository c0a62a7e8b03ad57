"""PPO with accelerate: a small language model learns to go on with a film review kindly.

Three engines live side by side. One samples from the policy, one gives the frozen reference
policy's logprobs, and one runs a sentiment classifier as the reward. It needs `accelerate`.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

import sidecar
from sidecar import training

PROMPTS = ["This film is", "I thought the acting was", "The plot was", "Overall, the movie felt"]
SAMPLING = {"n": 8, "temperature": 1.0, "max_new_tokens": 10, "ignore_eos": True}
SCORE_WEIGHT, KL_WEIGHT, VALUE_WEIGHT = 0.25, 0.02, 0.1
CLIP, GAE_LAMBDA, EPOCHS = 0.2, 0.95, 2


class Batch(NamedTuple):
    """The rollouts of one step. All outputs have the same length."""

    rollouts: list[Any]
    dtype: torch.dtype  # the engines', which the trainer computes in too
    old_logprobs: torch.Tensor
    rewards: torch.Tensor  # for each output token


class ActorCritic(torch.nn.Module):
    """The policy, with a value head on its last hidden state."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.value_head = torch.nn.Linear(self.policy.config.hidden_size, 1)
        torch.nn.init.zeros_(self.value_head.weight)

    def forward(self, rollouts: list[Any], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The logprob of each output token, and the value of the state before it."""
        rows = training.logprobs(self.policy, rollouts, dtype=dtype, return_hidden_states=True)
        logprobs, hidden = map(torch.stack, rows)
        return logprobs, self.value_head(hidden.to(self.value_head.weight.dtype))[..., 0].float()


def judge_rollouts(rollouts: list[Any], judge: sidecar.Engine) -> tuple[list[str], torch.Tensor]:
    prompts = [prompt for prompt in PROMPTS for _ in range(SAMPLING["n"])]
    reviews = [start + each["text"] for start, each in zip(prompts, rollouts, strict=True)]
    return reviews, torch.tensor(judge.reward(reviews, label="POSITIVE"))


def make_batch(
    rollouts: list[Any], reference: sidecar.Engine, scores: torch.Tensor
) -> tuple[Batch, float]:
    """Return the batch, and the mean KL divergence of an output from the reference policy."""
    sequences = [each["prompt_ids"] + each["output_ids"] for each in rollouts]
    starts = [len(each["prompt_ids"]) for each in rollouts]
    sampled = [[row[0] for row in each["meta_info"]["output_token_logprobs"]] for each in rollouts]
    old_logprobs = torch.tensor(sampled)
    kl = old_logprobs - torch.tensor(reference.logprobs(sequences, starts))
    rewards = -KL_WEIGHT * kl
    rewards[:, -1] += SCORE_WEIGHT * scores
    dtype = getattr(torch, reference.get_server_info()["dtype"])
    return Batch(rollouts, dtype, old_logprobs, rewards), kl.sum(1).mean().item()


def estimate_advantages(rewards: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    advantages = rewards - values
    advantages[:, :-1] += values[:, 1:]
    for position in reversed(range(rewards.shape[1] - 1)):
        advantages[:, position] += GAE_LAMBDA * advantages[:, position + 1]
    return advantages


def losses(model: Any, batch: Batch, device: torch.device) -> Iterator[torch.Tensor]:
    """PPO's loss for each epoch. The caller takes a step in between."""
    old_logprobs, rewards = batch.old_logprobs.to(device), batch.rewards.to(device)
    for epoch in range(EPOCHS):
        logprobs, values = model(batch.rollouts, batch.dtype)
        if epoch == 0:
            advantages = estimate_advantages(rewards, values.detach())
            returns = advantages + values.detach()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
        ratio = (logprobs - old_logprobs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        yield (VALUE_WEIGHT * (values - returns).square() - gain).mean()


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--reward-model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main() -> None:
    from accelerate import Accelerator  # here, as deepspeed_ppo.py imports the rest without it

    args = add_arguments(argparse.ArgumentParser(description=__doc__)).parse_args()
    accelerator = Accelerator()
    torch.manual_seed(args.seed)
    model = ActorCritic(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)

    small = {"context_length": 256, "max_total_tokens": 4096, "max_running_requests": 32}
    # For the training pass's very bits.
    small["enable_deterministic_inference"] = accelerator.device.type == "cuda"
    seed = args.seed * accelerator.num_processes + accelerator.process_index
    with (
        sidecar.Engine(args.model, enable_memory_saver=True, random_seed=seed, **small) as actor,
        sidecar.Engine(args.model, **small) as reference,
        sidecar.Engine(args.reward_model) as judge,
    ):
        for step in range(1, args.steps + 1):
            started = time.perf_counter()
            rollouts = actor.generate(PROMPTS, SAMPLING, return_logprob=True)
            reviews, logits = judge_rollouts(rollouts, judge)
            batch, kl = make_batch(rollouts, reference, logits)
            with actor.handover(model):
                for loss in losses(model, batch, accelerator.device):
                    accelerator.backward(loss)
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
            accelerator.print(
                f"step {step:2}  sentiment {logits.mean():5.2f}  KL {kl:5.2f}  "
                f"{time.perf_counter() - started:4.1f} s  {reviews[0]!r}",
                flush=True,
            )


if __name__ == "__main__":
    main()
