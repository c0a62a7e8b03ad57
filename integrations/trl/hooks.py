"""Hooks an engine into TRL's trainers, by replacing their generation methods, mostly private."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from sidecar.errors import ConfigError
from sidecar.integrations.trl import settings, tokenizing
from sidecar.integrations.trl.asynchronous import use_server
from sidecar.integrations.trl.exact_pass import log_once, obstacle_to_exact_pass, use_exact_pass
from sidecar.integrations.trl.gkd import sample_for_gkd
from sidecar.integrations.trl.head_checkpoints import keep_head_in_checkpoints
from sidecar.integrations.trl.images import model_inputs
from sidecar.integrations.trl.kinds import check_hooks, hooks_moved, kind_of, teaches_itself
from sidecar.integrations.trl.live_engine import engine_for
from sidecar.integrations.trl.rollouts import RolloutManager
from sidecar.integrations.trl.teacher import TeacherClient, check_teacher
from sidecar.interface import EngineInterface
from sidecar.lang import Program
from sidecar.protocol.replies import output_logprobs

_VERIFY_EVERY = 10


def use_sidecar(
    trainer: Any,
    engine: EngineInterface | None = None,
    *,
    teacher: EngineInterface | None = None,
    exact: bool = True,
    verify_every: int = _VERIFY_EVERY,
    **engine_args: Any,
) -> EngineInterface:
    """Make one of TRL's online or distillation trainers generate with an engine.

    Without `engine`, one is made for the trainer's model, from `engine_args`. Its weights are
    compared with the trainer's at every `verify_every`-th sync; 0 is never. The trainer computes
    its logprobs with the engine's forward pass where it can, unless `exact` is False. `teacher`
    takes the place of a teacher's server.
    """
    kind = check_hooks(trainer)
    _check_options(verify_every, exact)
    asks_itself = teaches_itself(type(trainer)) and trainer.use_teacher_server
    if teacher is not None:
        _check_teacher(trainer, teacher)
    if kind.way == "server":
        if engine_args:
            raise ConfigError(f"the server exists already, so {engine_args} would have no effect")
        return use_server(trainer, engine, verify_every)
    rollouts = _attach(trainer, engine, verify_every, engine_args, exact)
    if kind.way == "pairs":
        trainer._generate = partial(_generate_pairs, trainer, rollouts)
    elif kind.way == "gkd":
        sample_for_gkd(trainer, rollouts)
    elif kind.way == "batch":
        _replace_vllm(trainer, rollouts)
        theirs = trainer.vllm_generation.generate
        trainer.vllm_generation.generate = partial(_generate_once, theirs, rollouts)
        trainer.vllm_sync_frequency, trainer._last_vllm_sync_step = 1, -1
    else:
        _replace_vllm(trainer, rollouts)
        trainer._tokenize_prompts = tokenizing.wrapped(trainer)
        trainer._generate = partial(_generate_awake, trainer._generate, trainer, rollouts)
    if asks_itself:
        trainer.teacher_client = TeacherClient(rollouts.engine, rollouts.awake)
    elif teacher is not None:
        trainer.teacher_client = TeacherClient(teacher)
    return rollouts.engine


def make_rollout_func(
    engine: EngineInterface,
    *,
    program: Program | None = None,
    exact: bool = True,
    verify_every: int = _VERIFY_EVERY,
) -> Callable[[list[Any], Any], dict[str, Any]]:
    """A `rollout_func` for `GRPOTrainer`, which also syncs the weights and releases memory.

    `program` is run for each of the dataset's prompts, in place of one sample. `exact` and
    `verify_every` are as in `use_sidecar`.
    """
    if not isinstance(program, Program | None):
        raise ConfigError("program must be a function that is decorated with @lang.function")
    _check_options(verify_every, exact)
    attached: dict[Any, RolloutManager] = {}

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if trainer not in attached:
            if trainer.tools:
                raise ConfigError("TRL's tool turns bypass a rollout_func; call use_sidecar")
            # Without the correction, the user has asked for no private hooks.
            if is_hooked := trainer.args.vllm_importance_sampling_correction:
                check_hooks(trainer)
            attached[trainer] = _attach(trainer, engine, verify_every, {}, exact and is_hooked)
            if is_hooked:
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
    if getattr(trainer.accelerator.parallelism_config, "tp_size", 1) > 1:
        raise ConfigError(
            "parallelism_config splits the trainer's tensors, and such ranks need the same "
            "samples, which their engines do not give; shard the trainer with FSDP2 or ZeRO"
        )
    settings.check_logit_softcap(trainer.model.config)
    arguments = settings.engine_arguments(trainer.args) | engine_args
    params = settings.sampling_params(trainer)
    params |= settings.importance_sampling_params(trainer, params)
    dtype = engine.get_server_info()["dtype"] if engine else arguments.get("dtype")
    exact = exact and not kind_of(type(trainer)).is_distillation  # its loss needs the logits
    if exact and (reason := obstacle_to_exact_pass(trainer, dtype)):
        log_once(trainer, f"the trainer keeps TRL's forward pass: {reason}")
        exact = False
    if engine is None:
        engine = engine_for(trainer, arguments, exact)
    elif arguments:
        raise ConfigError(f"the engine exists already, so {arguments} would have no effect")
    seed = engine.get_server_info()["random_seed"] if "random_seed" in arguments else None
    seed = trainer.args.seed if seed is None else seed
    rollouts = RolloutManager(trainer, engine, params, seed, verify_every)
    keep_head_in_checkpoints(trainer, engine)
    if exact:
        use_exact_pass(trainer, rollouts)
    return rollouts


def _check_options(verify_every: Any, exact: Any) -> None:
    if not (isinstance(verify_every, int) and verify_every >= 0):
        raise ConfigError(f"verify_every must be an integer of at least 0, not {verify_every!r}")
    if not isinstance(exact, bool):
        raise ConfigError(f"exact must be True or False, not {exact!r}")


def _check_teacher(trainer: Any, teacher: EngineInterface) -> None:
    asks_a_server = getattr(trainer, "use_teacher_server", hasattr(trainer, "teacher_client"))
    if teaches_itself(type(trainer)) or not asks_a_server:
        raise ConfigError(
            f"this {type(trainer).__name__} would not ask teacher. ServerDistillationTrainer "
            "does, and IWOPDTrainer with use_teacher_server; AsyncDistillationTrainer takes "
            "teacher_server_urls"
        )
    check_teacher(trainer, teacher)


def _replace_vllm(trainer: Any, rollouts: RolloutManager) -> None:
    """TRL corrects for the gap between engine and trainer only if it believes that vLLM runs."""

    def generate(prompts: list[list[int]], images: Any = None, **_: Any) -> tuple[Any, ...]:
        replies = rollouts.generate(prompts, images)
        outputs = [reply["output_ids"] for reply in replies]
        logprobs = [[*zip(output_logprobs(reply))] for reply in replies]  # lists would feed the GC
        ids = [[*zip(each)] for each in outputs] if needs_ids else None
        return prompts, outputs, logprobs, ids, rollouts.masks and rollouts.masks.add(replies)

    needs_ids = kind_of(type(trainer)).way == "batch"
    info = rollouts.engine.get_server_info()
    if info["gather_prompts"]:  # so that a rank without tool calls still joins each turn
        trainer.args.vllm_tensor_parallel_size = info["tp_size"]
    limits = SimpleNamespace(max_model_len=info["context_length"])
    trainer.vllm_generation = SimpleNamespace(
        generate=generate,
        sync_weights=lambda: None,  # `RolloutManager.awake` does both
        sleep=lambda: None,
        lora_sync=False,
        llm=SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits)),
    )
    trainer.use_vllm, trainer._last_loaded_step = True, -1


def _generate_once(generate: Any, rollouts: RolloutManager, **arguments: Any) -> Any:
    with rollouts.awake():
        return generate(**arguments)


def _generate_awake(
    generate: Any, trainer: Any, rollouts: RolloutManager, prompts: list[Any]
) -> Any:
    """Keep the engine awake for all tool-calling turns, whose number differs between ranks."""
    with rollouts.awake():
        result = generate(prompts)
        if not (rollouts.gap_sample or getattr(trainer, "rollout_func", None)):
            raise hooks_moved("the trainer generated without calling vllm_generation")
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
