"""Time reward scoring on a GPU, with the engine and with padded transformers batches.

The reward model has random bf16 weights. The 512 sequences have log-normal lengths. They are scored
once as unrelated sequences, and once as groups of 8 that share a prompt.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import sidecar
from sidecar.bench.clock import timed

NUM_SEQUENCES, PROMPT_TOKENS, PAD = 512, 256, 0


def draw(group_size: int, vocab_size: int) -> list[list[int]]:
    rng = np.random.default_rng(0)
    lengths = (300 * rng.lognormal(0, 0.7, NUM_SEQUENCES)).clip(16, 1792).astype(int)
    prompts = rng.integers(1, vocab_size, (NUM_SEQUENCES // group_size, PROMPT_TOKENS))
    return [
        [*prompts[index // group_size].tolist(), *rng.integers(1, vocab_size, length).tolist()]
        for index, length in enumerate(lengths)
    ]


@torch.inference_mode()
def in_padded_batches(model: Any, sequences: list[list[int]], size: int) -> list[float]:
    logits = []
    for start in range(0, len(sequences), size):
        rows = [torch.tensor(each) for each in sequences[start : start + size]]
        ids = pad_sequence(rows, batch_first=True, padding_value=PAD).cuda()
        logits.append(model(ids, attention_mask=ids != PAD, use_cache=False).logits[:, 0])
    return torch.cat(logits).tolist()


def with_engine(engine: sidecar.Engine, sequences: list[list[int]]) -> list[float]:
    engine.flush_cache()
    return engine.reward(input_ids=sequences)


def median_time(score: Callable[[], list[float]], repeats: int) -> tuple[float, list[float]]:
    rewards = score()  # it also warms up
    return statistics.median(timed(score)[0] for _ in range(repeats)), rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
    parser.add_argument("--batch-size", type=int, default=16, help="for transformers")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(args.model, num_labels=1, pad_token_id=PAD)
    with torch.device("cuda"):
        classifier = transformers.AutoModelForSequenceClassification
        model = classifier.from_config(config, dtype=torch.bfloat16).eval()
    as_classifier = {"architectures": [type(model).__name__], "num_labels": 1, "pad_token_id": PAD}
    engine = sidecar.Engine(
        args.model, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True,
        json_model_override_args=as_classifier,
    )  # fmt: skip
    engine.update_weights_from_model(model)

    for group_size in (1, 8):
        sequences = draw(group_size, config.vocab_size)
        ours, rewards = median_time(partial(with_engine, engine, sequences), args.repeats)
        padded = partial(in_padded_batches, model, size=args.batch_size)
        theirs, expected = median_time(partial(padded, sequences), args.repeats)
        by_length, _ = median_time(partial(padded, sorted(sequences, key=len)), args.repeats)
        print(
            f"groups of {group_size}, {sum(map(len, sequences))} tokens: sidecar {ours:.2f} s, "
            f"transformers {theirs:.2f} s ({theirs / ours:.1f}x), sorted by length "
            f"{by_length:.2f} s ({by_length / ours:.1f}x); rewards differ by "
            f"{np.abs(np.subtract(rewards, expected)).mean():.3f}, "
            f"and spread by {np.std(expected):.2f}"
        )


if __name__ == "__main__":
    main()
