"""The engine's part in a trainer's step: wake, take the weights, sample, and give memory back."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers import TrainerCallback

from sidecar.errors import ConfigError, EngineStateError, SidecarError, name_some
from sidecar.integrations.aborts import AbortRetrier
from sidecar.integrations.trl.kinds import kind_of, teaches_itself
from sidecar.integrations.trl.logprob_gap import Sample, can_measure_gap, logprob_gap
from sidecar.integrations.trl.programs import TrainerBackend, as_rollout
from sidecar.integrations.trl.sampling_masks import SamplingMasks
from sidecar.integrations.trl.sharing import SharedEngine
from sidecar.interface import EngineInterface
from sidecar.lang import Program
from sidecar.lang.state import derive_seed
from sidecar.protocol.kept_sets import kept_sets
from sidecar.protocol.replies import output_logprobs
from sidecar.training.precision import obstacle_to_following
from sidecar.training.sampled_with import SampledSettings

_Metrics = dict[str, list[float]]


class RolloutManager(TrainerCallback):
    """Wakes, syncs and releases the engine around a trainer's rollouts, and logs their metrics.

    The weights are released at every event that may change the trainer's, so they are never stale.
    """

    def __init__(
        self,
        trainer: Any,
        engine: EngineInterface,
        params: dict[str, Any],
        seed: int,
        verify_every: int,
    ) -> None:
        self.engine = engine
        self._sampler, self._params = AbortRetrier(engine), params
        self.gap_sample: Sample | None = None  # None until the current rollout has sampled
        self.replies: list[Any] = []  # of the current rollout
        self.unchanged: dict[Any, tuple[Any, Any]] = {}  # what the exact pass has read of a model
        self._trainer, self._seed, self._verify_every = trainer, seed, verify_every
        self._has_weights = False
        self._num_syncs = 0
        self._num_samples: dict[bool, int] = defaultdict(int)  # in this step, by training or not
        self._unlogged: dict[bool, _Metrics] = {mode: defaultdict(list) for mode in (True, False)}

        info = engine.get_server_info()
        self.dtype, self._gathers = getattr(torch, info["dtype"]), info["gather_prompts"]
        self.fp32_head = getattr(trainer.args, "cast_lm_head_to_fp32", False)
        has_it = info["enable_fp32_lm_head"]
        if has_it != self.fp32_head and (has_it or self.dtype != torch.float32):
            raise ConfigError(
                f"the trainer has cast_lm_head_to_fp32={self.fp32_head}, so the engine needs "
                f"enable_fp32_lm_head={self.fp32_head}"
            )
        # What the exact pass follows. The scales of KV are those of the last rollout.
        self.precision: Any = {} if obstacle_to_following(info["precision"]) else info["precision"]
        self.masks = SamplingMasks(trainer) if "custom_params" in params else None
        self._shared = SharedEngine(engine, trainer.accelerator)
        self._shared.release()
        trainer.add_callback(self)
        self._trainer_log, trainer.log = trainer.log, self._log

    @contextmanager
    def awake(self) -> Iterator[None]:
        """In the scope, the engine has memory and current weights. All ranks enter it together."""
        is_new = not self._has_weights
        self.gap_sample, self.replies, self.unchanged = None, [], {}
        if self.masks:
            self.masks.begin_rollout()
        try:
            self._wake()
            self._shared.wait_for_all()
            yield
            self._shared.wait_for_all()
            if "kv_cache_dtype" in self.precision:
                self.precision = self._latest_precision()
            if self._verify_every and (self._num_syncs - 1) % self._verify_every == 0:
                self._verify()
        except BaseException:
            with suppress(SidecarError):  # it would hide the cause
                self._drop_weights()
            raise
        self._shared.release(["kv_cache", "cuda_graph"])
        if not self._generates_again_in_this_step():
            self._drop_weights()
        if is_new and self.gap_sample and can_measure_gap(self._trainer):
            self._metrics["logprob_gap"].append(logprob_gap(self._trainer, self.gap_sample))

    def generate(self, prompts: list[list[int]], images: list[Any] | None) -> list[Any]:
        """One sample for each prompt. Each entry of `images` is a list, or None."""
        if not prompts:
            if self._gathers:  # the engine's other ranks wait for this one
                self.engine.generate(None, {"max_new_tokens": 0}, [0], verbatim=True)
            return []
        params = [self._params | {"sampling_seed": self._next_seed()} for _ in prompts]
        started = time.perf_counter()
        replies = self._sampler.generate(
            None, params, prompts, return_logprob=True, image_data=images
        )
        seconds = time.perf_counter() - started
        self.replies += replies

        def total(key: str) -> int:
            return sum(reply["meta_info"].get(key, 0) for reply in replies)

        self._metrics["rollout_seconds"].append(seconds)
        self._metrics["tokens_per_second"].append(total("completion_tokens") / seconds)
        self._metrics["cache_hit_rate"].append(total("cached_tokens") / total("prompt_tokens"))
        if steps := total("spec_verify_ct"):
            self._metrics["spec_accept_length"].append(1 + total("spec_num_correct_drafts") / steps)
        # The first with images, if any: a sharded tower must run on all ranks or none.
        for reply, own_images in zip(replies, images or [None] * len(replies), strict=True):
            if not self.gap_sample or (own_images and not self.gap_sample.images):
                ids = reply["prompt_ids"], reply["output_ids"]
                self.gap_sample = Sample(*ids, output_logprobs(reply), own_images, kept_sets(reply))
        return replies

    def run(self, program: Program, prompts: list[Any]) -> dict[str, list[Any]]:
        """One run for each prompt, as a `rollout_func` returns them."""
        started = time.perf_counter()
        states = program.run_batch(
            [(each,) for each in prompts], backend=TrainerBackend(self.engine, self._trainer),
            sampling_seed=self._next_seed(), **self._params,
        )  # fmt: skip
        rollout = as_rollout(states)
        seconds = time.perf_counter() - started
        self._metrics["rollout_seconds"].append(seconds)
        self._metrics["tokens_per_second"].append(sum(map(sum, rollout["env_mask"])) / seconds)
        # The logprob gap is measured on the first run's first sample.
        first = {key: column[0] for key, column in rollout.items()}
        end = [*first["env_mask"], 0].index(0)
        self.gap_sample = Sample(
            first["prompt_ids"], first["completion_ids"][:end], first["logprobs"][:end]
        )
        return rollout

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._num_samples.clear()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._drop_weights()

    # Before the optimizer's step, since a callback ahead of ours may evaluate right after it.
    on_pre_optimizer_step = on_train_end = on_evaluate = on_predict = on_train_begin

    @property
    def _metrics(self) -> _Metrics:
        return self._unlogged[self._trainer.model.training]

    def _wake(self) -> None:
        started = time.perf_counter()
        if self._has_weights:
            return self._shared.resume()
        self._shared.take_weights(self._trainer.model, str(self._trainer.state.global_step))
        self._shared.resume()
        self._has_weights = True
        self._num_syncs += 1
        self._metrics["sync_seconds"].append(time.perf_counter() - started)

    def _latest_precision(self) -> Any:
        """A `rollout_func` keeps its replies to itself."""
        if self.replies:
            return SampledSettings(self.replies).precision()
        return self.engine.get_server_info()["precision"]

    def _drop_weights(self) -> None:
        self._has_weights, self.unchanged = False, {}
        self._shared.release()

    def _generates_again_in_this_step(self) -> bool:
        """A trainer that is its own teacher comes back for each micro-batch."""
        args, kind = self._trainer.args, type(self._trainer)
        whole = args.gradient_accumulation_steps
        batches = getattr(
            args, "steps_per_generation", 1 if kind_of(kind).way == "pairs" else whole
        )
        batches *= getattr(args, "num_iterations", 1)
        asks_itself = teaches_itself(kind) and args.use_teacher_server
        return not self._trainer.model.training or batches < whole or asks_itself

    def _next_seed(self) -> int | None:
        """From the rank and the step, so a resumed run draws what the first would have."""
        trainer, is_training = self._trainer, self._trainer.model.training
        self._num_samples[is_training] += 1
        place = (trainer.accelerator.process_index, trainer.state.global_step, is_training)
        return derive_seed(self._seed, *place, self._num_samples[is_training])

    def _verify(self) -> None:
        if names := self._shared.differences(self._trainer.model):
            raise EngineStateError(
                f"at step {self._trainer.state.global_step}, the engine sampled from other weights "
                f"than the trainer's: {name_some(names)}"
            )

    def _log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        is_training = "loss" in logs or "train_loss" in logs
        prefix, metrics = "sidecar" if is_training else "eval_sidecar", self._unlogged[is_training]
        logs |= {f"{prefix}/{key}": statistics.fmean(row) for key, row in metrics.items()}
        metrics.clear()
        self._trainer_log(logs, *arguments, **options)
