"""Hooks an engine into TRL's trainers, by replacing their generation methods, mostly private."""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.errors import ConfigError
from sidecar.integrations.trl import settings, tokenizing
from sidecar.integrations.trl.exact_pass import log_once, obstacle_to_exact_pass, use_exact_pass
from sidecar.integrations.trl.images import model_inputs
from sidecar.integrations.trl.live_engine import engine_for
from sidecar.integrations.trl.rollouts import RolloutManager, sampling_mask_of
from sidecar.interface import EngineInterface
from sidecar.lang import Program
from sidecar.protocol.replies import output_logprobs

_SUPPORTED_VERSIONS = "trl>=1.20,<1.22"
_VERIFY_EVERY = 10

# For each trainer, the parameters of its `_generate`, and the attributes that are read or set.
_GRPO_ATTRIBUTES = ["generation_kwargs", "use_vllm", "_generate_single_turn", "_tokenize_prompts"]
_HOOKS = {
    "GRPOTrainer": (["prompts"], _GRPO_ATTRIBUTES),
    "RLOOTrainer": (["prompts"], _GRPO_ATTRIBUTES),
    "OnlineDPOTrainer": (["model", "prompts", "images"], ["generation_kwargs"]),
}


def use_sidecar(
    trainer: Any,
    engine: EngineInterface | None = None,
    *,
    exact: bool = True,
    verify_every: int = _VERIFY_EVERY,
    **engine_args: Any,
) -> EngineInterface:
    """Make a `GRPOTrainer`, `RLOOTrainer` or `OnlineDPOTrainer` generate with an engine.

    Without `engine`, one is made for the trainer's model, from `engine_args`. Its weights are
    compared with the trainer's at every `verify_every`-th sync; 0 is never. The trainer computes
    its logprobs with the engine's forward pass where it can, unless `exact` is False.
    """
    kind = _check_hooks(trainer)
    rollouts = _attach(trainer, engine, verify_every, engine_args, exact)
    if kind == "OnlineDPOTrainer":
        trainer._generate = partial(_generate_pairs, trainer, rollouts)
    else:
        _replace_vllm(trainer, rollouts)
        trainer._tokenize_prompts = tokenizing.wrapped(trainer)
        trainer._generate = partial(_generate_awake, trainer._generate, trainer, rollouts)
    return rollouts.engine


def make_rollout_func(
    engine: EngineInterface, *, program: Program | None = None, verify_every: int = _VERIFY_EVERY
) -> Callable[[list[Any], Any], dict[str, Any]]:
    """A `rollout_func` for `GRPOTrainer`, which also syncs the weights and releases memory.

    `program` is run for each of the dataset's prompts, in place of one sample.
    """
    if not isinstance(program, Program | None):
        raise ConfigError("program must be a function that is decorated with @lang.function")
    attached: dict[Any, RolloutManager] = {}

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if trainer not in attached:
            if trainer.tools:
                raise ConfigError("TRL's tool turns bypass a rollout_func; call use_sidecar")
            attached[trainer] = _attach(trainer, engine, verify_every, {}, exact=False)
            if trainer.args.vllm_importance_sampling_correction:
                _check_hooks(trainer)
                _replace_vllm(trainer, attached[trainer])
        with attached[trainer].awake():
            if program:
                return attached[trainer].run(program, prompts)
            prompt_ids, images = tokenizing.as_grpo(trainer, prompts)
            replies = attached[trainer].generate(prompt_ids, images)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [reply["output_ids"] for reply in replies],
            "logprobs": [output_logprobs(reply) for reply in replies],
        }

    return rollout


def _attach(
    trainer: Any,
    engine: EngineInterface | None,
    verify_every: int,
    engine_args: dict[str, Any],
    exact: bool,
) -> RolloutManager:
    if any(isinstance(each, RolloutManager) for each in trainer.callback_handler.callbacks):
        raise ConfigError("this trainer generates with sidecar already")
    if not (isinstance(verify_every, int) and verify_every >= 0):
        raise ConfigError(f"verify_every must be an integer of at least 0, not {verify_every!r}")
    if not isinstance(exact, bool):
        raise ConfigError(f"exact must be True or False, not {exact!r}")
    if getattr(trainer.accelerator.parallelism_config, "tp_size", 1) > 1:
        raise ConfigError(
            "parallelism_config splits the trainer's tensors, and such ranks need the same "
            "samples, which their engines do not give; shard the trainer with FSDP2 or ZeRO"
        )
    arguments = settings.engine_arguments(trainer.args) | engine_args
    params = settings.sampling_params(trainer)
    params |= settings.importance_sampling_params(trainer, params)
    dtype = engine.get_server_info()["dtype"] if engine else arguments.get("dtype")
    if exact and (reason := obstacle_to_exact_pass(trainer, dtype, "custom_params" in params)):
        log_once(trainer, f"the trainer keeps TRL's forward pass: {reason}")
        exact = False
    if engine is None:
        engine = engine_for(trainer, arguments, exact)
    elif arguments:
        raise ConfigError(f"the engine exists already, so {arguments} would have no effect")
    seed = engine.get_server_info()["random_seed"] if "random_seed" in arguments else None
    seed = trainer.args.seed if seed is None else seed
    rollouts = RolloutManager(trainer, engine, params, seed, verify_every)
    if exact:
        use_exact_pass(trainer, rollouts)
    return rollouts


def _check_hooks(trainer: Any) -> str:
    kinds = [each.__name__ for each in type(trainer).__mro__ if each.__name__ in _HOOKS]
    if not kinds:
        raise ConfigError(
            f"expected one of TRL's {', '.join(_HOOKS)}, not {type(trainer).__name__}"
        )
    if trainer.args.use_vllm:
        raise ConfigError("use_vllm=True starts vLLM; leave it off to generate with sidecar")
    parameters, attributes = _HOOKS[kinds[0]]
    for name in ["_generate", *attributes]:
        if not hasattr(trainer, name):
            raise _hooks_moved(f"{kinds[0]} has no {name}")
    if list(inspect.signature(type(trainer)._generate).parameters)[1:] != parameters:
        raise _hooks_moved(f"{kinds[0]}._generate does not take {parameters}")
    return kinds[0]


def _hooks_moved(detail: str) -> ConfigError:
    import trl

    return ConfigError(
        f"the hooks that sidecar needs have moved in TRL {trl.__version__}, or in a subclass: "
        f"{detail}. They are known for {_SUPPORTED_VERSIONS}."
    )


def _replace_vllm(trainer: Any, rollouts: RolloutManager) -> None:
    """TRL corrects for the gap between engine and trainer only if it believes that vLLM runs."""

    def generate(prompts: list[list[int]], images: Any = None, **_: Any) -> tuple[Any, ...]:
        replies = rollouts.generate(prompts, images)
        logprobs = [[*zip(output_logprobs(reply))] for reply in replies]  # lists would feed the GC
        sets = [*map(sampling_mask_of, replies)]
        outputs = [reply["output_ids"] for reply in replies]
        return prompts, outputs, logprobs, None, None if None in sets else sets

    info = rollouts.engine.get_server_info()
    if info["gather_prompts"]:  # so that a rank without tool calls still joins each turn
        trainer.args.vllm_tensor_parallel_size = info["tp_size"]
    limits = SimpleNamespace(max_model_len=info["context_length"])
    trainer.vllm_generation = SimpleNamespace(
        generate=generate,
        sync_weights=lambda: None,  # `RolloutManager.awake` does both
        sleep=lambda: None,
        llm=SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits)),
    )
    trainer.use_vllm, trainer._last_loaded_step = True, -1


def _generate_awake(
    generate: Any, trainer: Any, rollouts: RolloutManager, prompts: list[Any]
) -> Any:
    """Keep the engine awake for all tool-calling turns, whose number differs between ranks."""
    with rollouts.awake():
        result = generate(prompts)
        if not (rollouts.gap_sample or getattr(trainer, "rollout_func", None)):
            raise _hooks_moved("the trainer generated without calling vllm_generation")
    if getattr(trainer.args, "vllm_importance_sampling_correction", False) and result[4] is None:
        raise ConfigError(
            "the rollout_func gave no logprobs; set vllm_importance_sampling_correction=False"
        )
    return result


def _generate_pairs(
    trainer: Any, rollouts: RolloutManager, model: Any, prompts: list[Any], images: Any = None
) -> tuple[Any, ...]:
    """The first sample of every prompt, and then the second, as `OnlineDPOTrainer` pads them."""
    from trl import maybe_apply_chat_template

    processor = trainer.processing_class
    texts = [maybe_apply_chat_template({"prompt": each}, processor)["prompt"] for each in prompts]
    image_inputs = {"images": [[each] for each in images]} if images else {}
    batch = processor(
        text=texts, return_tensors="pt", padding=True, padding_side="left",
        add_special_tokens=False, **image_inputs,
    )  # fmt: skip
    ids, mask = batch["input_ids"].repeat(2, 1), batch["attention_mask"].repeat(2, 1)
    prompt_ids = [row[kept.bool()].tolist() for row, kept in zip(ids, mask, strict=True)]
    with rollouts.awake():
        replies = rollouts.generate(
            prompt_ids, 2 * image_inputs["images"] if image_inputs else None
        )
    outputs = [torch.tensor(reply["output_ids"]) for reply in replies]
    filler = getattr(processor, "tokenizer", processor).pad_token_id
    completions = pad_sequence(outputs, True, filler)
    completion_mask = pad_sequence([*map(torch.ones_like, outputs)], True, 0)
    twice = {name: torch.cat([each] * 2) for name, each in model_inputs(trainer, batch).items()}
    tensors = (
        each.to(trainer.accelerator.device) for each in (ids, mask, completions, completion_mask)
    )
    return *tensors, twice if image_inputs else None
