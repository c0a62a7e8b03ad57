"""TRL's trainers that sample, and the private parts of each that the adapter relies on."""

import inspect
from typing import Any, Literal, NamedTuple

from sidecar.errors import ConfigError

SCORE = "_get_per_token_logps_and_entropies"
_SUPPORTED_VERSIONS = "trl>=1.20,<1.22"


class Kind(NamedTuple):
    """How a trainer samples."""

    # "turns": `method` spans all turns of a rollout. "batch": it is one call of `vllm_generation`.
    # "pairs" and "gkd" have no such object. "server": another process asks a server.
    way: Literal["turns", "batch", "pairs", "gkd", "server"]
    method: str
    parameters: tuple[str, ...]  # of that method
    attributes: tuple[str, ...]  # that are read or set
    is_distillation: bool = True


_VLLM = ("generation_kwargs", "use_vllm")
_TURNS = Kind(
    "turns", "_generate", ("prompts",), (*_VLLM, "_generate_single_turn", "_tokenize_prompts")
)
_SLICES = ("slices", "on_policy_indices")
_SELF_TAUGHT = Kind("batch", "_generate_vllm", ("prompt_ids",), (*_VLLM, "teacher_client"))
_WORKER = ("weight_transfer", "rollout_worker", "vllm_client", "_lora_sync")
_SERVER = Kind("server", "_streaming_iter", (), _WORKER)
_KINDS = {
    "GRPOTrainer": _TURNS._replace(is_distillation=False),
    "RLOOTrainer": _TURNS._replace(is_distillation=False),
    "OnlineDPOTrainer": Kind(
        "pairs", "_generate", ("model", "prompts", "images"), ("generation_kwargs",), False
    ),
    "DistillationTrainer": _TURNS,
    "GKDTrainer": Kind("gkd", "_maybe_generate", ("inputs",), ("generation_kwargs", "lmbda")),
    "GOLDTrainer": Kind("batch", "_generate_on_policy_for_slices", _SLICES, _VLLM),
    "IWOPDTrainer": Kind("batch", "_generate_student_completions", _SLICES, _VLLM),
    "SDFTTrainer": _SELF_TAUGHT,
    "SDPOTrainer": _SELF_TAUGHT,
    "AsyncGRPOTrainer": _SERVER._replace(is_distillation=False),
    "AsyncDistillationTrainer": _SERVER,
}


def trls_class(trainer_class: type) -> type:
    """The nearest base class that is one of the table's."""
    for each in trainer_class.__mro__:
        if each.__name__ in _KINDS and each.__module__.startswith("trl."):
            return each
    raise ConfigError(f"expected one of TRL's {', '.join(_KINDS)}, not {trainer_class.__name__}")


def kind_of(trainer_class: type) -> Kind:
    return _KINDS[trls_class(trainer_class).__name__]


def teaches_itself(trainer_class: type) -> bool:
    """Whether its `use_teacher_server` means the engine that it samples from."""
    return kind_of(trainer_class) is _SELF_TAUGHT


def check_hooks(trainer: Any) -> Kind:
    name, kind = trls_class(type(trainer)).__name__, kind_of(type(trainer))
    if getattr(trainer.args, "use_vllm", False):
        raise ConfigError("use_vllm=True starts vLLM; leave it off to generate with sidecar")
    for attribute in (kind.method, *kind.attributes):
        if not hasattr(trainer, attribute):
            raise hooks_moved(f"{name} has no {attribute}")
    _, *parameters = inspect.signature(getattr(type(trainer), kind.method)).parameters
    if parameters != [*kind.parameters]:
        raise hooks_moved(f"{name}.{kind.method} does not take {[*kind.parameters]}")
    return kind


def hooks_moved(detail: str) -> ConfigError:
    import trl

    return ConfigError(
        f"the hooks that sidecar needs have moved in TRL {trl.__version__}, or in a subclass: "
        f"{detail}. They are known for {_SUPPORTED_VERSIONS}."
    )
