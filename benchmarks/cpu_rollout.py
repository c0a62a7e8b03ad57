"""Time a small rollout on the CPU, with the engine and with transformers' `generate`.

Both draw 8 samples for each of 4 chat prompts in fp32, at temperature 1, and every sample has the
same length under both. Each repeat starts from an empty cache.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import sidecar

SAMPLES = 8
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Summarise the plot of Romeo and Juliet for a reader who has never heard of the play, "
    "and say why it is still performed.",
]


def seconds(action: Callable[[], None]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    engine = sidecar.Engine(args.model, device="cpu")
    tokenizer = engine.get_tokenizer()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts = [prompt for prompt in prompts for _ in range(SAMPLES)]
    lengths = (32 * np.random.default_rng(0).lognormal(0, 0.7, len(prompts))).clip(4, 128)
    lengths = lengths.astype(int).tolist()

    def with_engine() -> None:
        engine.flush_cache()
        params = [{"max_new_tokens": length, "ignore_eos": True} for length in lengths]
        replies = engine.generate(None, params, prompts, return_logprob=True)
        assert [len(reply["output_ids"]) for reply in replies] == lengths

    def with_transformers() -> None:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        ends = batch["input_ids"].shape[1] + torch.tensor(lengths)

        def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return ids.shape[1] >= ends

        ids = model.generate(
            **batch, do_sample=True, top_k=0, eos_token_id=None, max_new_tokens=max(lengths),
            stopping_criteria=[has_ended],
        )  # fmt: skip
        assert ids.shape[1] == ends.max()

    runs = [(seconds(with_engine), seconds(with_transformers)) for _ in range(args.repeats)]
    ours, theirs = (statistics.median(column) for column in zip(*runs, strict=True))
    print(f"{sum(lengths)} tokens, in answers of {min(lengths)} to {max(lengths)}")
    print(f"sidecar {ours:.1f} s, transformers {theirs:.1f} s: {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
