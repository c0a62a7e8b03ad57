"""Time the phases of a TRL GRPO step on a GPU, with sidecar and with TRL's own generation.

The model has random bf16 weights, so no sample ends early: a step is 16 prompts x 8 samples of 512
tokens. Both trainers have the same config, and each one's first step is a warm-up.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from sidecar.integrations.trl import use_sidecar

PROMPTS, SAMPLES, PROMPT_TOKENS, COMPLETION_TOKENS, MICRO_BATCH = 16, 8, 128, 512, 16


class Clock(transformers.TrainerCallback):
    """Adds up the seconds of each phase of each training step."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def now(self) -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append(defaultdict(float, step=-self.now()))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["step"] += self.now()

    def time_method(self, owner: Any, name: str, phase: str) -> None:
        method = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            started = self.now()
            result = method(*arguments, **options)
            if self.steps:
                self.steps[-1][phase] += self.now() - started
            return result

        setattr(owner, name, timed)


def number_tokenizer(config: Any) -> Any:
    vocabulary = {str(token): token for token in range(config.vocab_size)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    eos = str(config.eos_token_id)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, pad_token=eos)


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(np.mean(ids) % 1) for ids in completion_ids]


def run(name: str, steps: int, uses_sidecar: bool) -> float:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = np.random.default_rng(0).integers(1000, 100_000, (PROMPTS * (1 + steps), PROMPT_TOKENS))
    dataset = Dataset.from_dict({"prompt": [" ".join(map(str, row)) for row in ids]})
    args = GRPOConfig(
        tempfile.mkdtemp(), max_steps=1 + steps, per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=PROMPTS * SAMPLES // MICRO_BATCH, num_generations=SAMPLES,
        max_completion_length=COMPLETION_TOKENS, logging_steps=1, save_strategy="no",
        report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = GRPOTrainer(model, reward, args, dataset, processing_class=number_tokenizer(config))
    trainer.remove_callback(transformers.PrinterCallback)
    clock = Clock()
    if uses_sidecar:
        engine = use_sidecar(trainer)
        clock.time_method(engine, "generate", "(sampling)")
        for method in ("resume_memory_occupation", "update_weights_from_model"):
            clock.time_method(engine, method, "(resume and sync)")
        clock.time_method(engine, "release_memory_occupation", "(release)")
    clock.time_method(trainer, "_generate", "rollout")
    trainer.add_callback(clock)
    trainer.train()

    timed = clock.steps[1:]
    seconds = {phase: statistics.mean(step[phase] for step in timed) for phase in timed[0]}
    seconds["training"] = seconds["step"] - seconds["rollout"]
    logs = trainer.state.log_history[-2]
    print(
        "sidecar:" if uses_sidecar else "TRL's own:",
        ", ".join(f"{phase} {value:.2f} s" for phase, value in seconds.items()),
        f"; mean length {logs['completions/mean_length']:.0f},",
        f"gap {logs.get('sampling/sampling_logp_difference/mean')}",
    )
    return seconds["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    theirs, ours = (run(args.model, args.steps, uses_sidecar) for uses_sidecar in (False, True))
    print(f"{theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
