"""`sidecar bench step`: whole steps of TRL's `GRPOTrainer`, from the rollout to the optimizer."""

import math
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

from sidecar.bench.audit import require
from sidecar.bench.clock import now
from sidecar.bench.harness import Figures
from sidecar.bench.model import ModelSource
from sidecar.bench.start import SOURCE_ARGUMENTS, placement
from sidecar.bench.workloads import Workload, parse_workload
from sidecar.errors import ConfigError
from sidecar.integrations.trl import use_sidecar

_GAP = "sampling/sampling_logp_difference"


class StepClock(transformers.TrainerCallback):
    """Notes when each step starts, when its rollout reaches the reward, and when it ends."""

    def __init__(self) -> None:
        self.steps: list[Figures] = []
        self._started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = now()

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens = sum(map(len, completion_ids))
        self.steps.append({"s": 0, "rollout_s": now() - self._started, "output_tokens": tokens})
        return [float(ids[0] % 2) for ids in completion_ids]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        step = self.steps[-1]
        step["s"] = now() - self._started
        step["train_s"] = step["s"] - step["rollout_s"]


def measure(source: ModelSource, flags: Namespace, seed: int) -> Iterator[Figures]:
    is_exact = flags.engine == "sidecar" and not flags.no_exact
    for name in flags.workload:
        with ExitStack() as stack:
            clock, folder = StepClock(), stack.enter_context(tempfile.TemporaryDirectory())
            trainer = _trainer(source, flags, parse_workload(name), seed, clock, folder)
            if flags.engine == "sidecar":
                arguments = {key: x for key, x in flags.set if key not in SOURCE_ARGUMENTS}
                stack.enter_context(use_sidecar(trainer, exact=is_exact, **arguments))
            trainer.train()
        steps, logs = clock.steps[1:], trainer.state.log_history[1:-1]  # the first is a warm-up
        require(all(0 < each["grad_norm"] < math.inf for each in logs), "a step trained nothing")
        has_gap = f"{_GAP}/max" in logs[0]
        yield {
            "workload": name,
            "exact": is_exact,
            **{key: fmean(step[key] for step in steps) for key in steps[0]},
            "gap": fmean(each[f"{_GAP}/mean"] for each in logs) if has_gap else None,
            "max_gap": max(each[f"{_GAP}/max"] for each in logs) if has_gap else None,
        }


def _trainer(
    source: ModelSource, flags: Namespace, work: Workload, seed: int, clock: StepClock, folder: str
) -> Any:
    batches, rest = divmod(work.prompts * work.samples, flags.micro_batch)
    if rest or work.samples < 2 or work.system_tokens:
        raise ConfigError(
            "a step needs at least 2 samples, no system_tokens, and prompts x samples to be a "
            f"multiple of --micro-batch {flags.micro_batch}"
        )
    (device, dtype), vocab_size = placement(dict(flags.set)), source.config.vocab_size
    model = source.real(device, dtype) if flags.real_weights else source.random(device, dtype, seed)
    rng, steps = np.random.default_rng(seed), 1 + flags.steps
    prompts = work.draw_prompts(rng, vocab_size, work.prompts * steps, flags.prompts)
    stops = work.draw_stops(rng, vocab_size) if work.median_tokens < work.max_tokens else []
    tokenizer = _number_tokenizer(vocab_size, eos := min(source.eos_ids, default=0))
    config = trl.GRPOConfig(
        folder, max_steps=steps, per_device_train_batch_size=flags.micro_batch,
        gradient_accumulation_steps=batches, num_generations=work.samples, top_p=work.top_p,
        max_completion_length=work.max_tokens, generation_kwargs={"eos_token_id": [eos, *stops]},
        bf16=dtype == torch.bfloat16, use_cpu=device.type == "cpu", seed=seed, logging_steps=1,
        save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    data = datasets.Dataset.from_dict({"prompt": [" ".join(map(str, ids)) for ids in prompts]})
    trainer = trl.GRPOTrainer(
        model.requires_grad_(), clock.reward, config, data, processing_class=tokenizer,
        callbacks=[clock],
    )  # fmt: skip
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _number_tokenizer(vocab_size: int, eos: int) -> Any:
    """A token's text is its id, so that any ids can be a prompt."""
    vocabulary = {str(token): token for token in range(vocab_size)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    # As a whole word, or it would be cut out of longer numbers.
    end = tokenizers.AddedToken(str(eos), single_word=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, pad_token=end)
