"""The public function of `sidecar.training`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, overload

import torch

from sidecar.training.forward import TrainingPass
from sidecar.training.policy import Policy
from sidecar.training.rollouts import listed, read_rollouts
from sidecar.training.sampled_with import SampledSettings

_Rows = list[torch.Tensor]


@overload
def logprobs(
    model: torch.nn.Module,
    rollouts: Iterable[Any],
    temperature: float | None = ...,
    *,
    dtype: torch.dtype | None = ...,
    fp32_head: bool | None = ...,
    precision: Mapping[str, Any] | None = ...,
    ignore_lora_path: bool = ...,
    return_entropy: Literal[False] = ...,
    return_hidden_states: Literal[False] = ...,
) -> _Rows: ...
@overload
def logprobs(
    model: torch.nn.Module,
    rollouts: Iterable[Any],
    temperature: float | None = ...,
    *,
    dtype: torch.dtype | None = ...,
    fp32_head: bool | None = ...,
    precision: Mapping[str, Any] | None = ...,
    ignore_lora_path: bool = ...,
    return_entropy: bool = ...,
    return_hidden_states: bool = ...,
) -> tuple[_Rows, ...]: ...
@torch.compiler.disable  # a user's compiled module may call it
def logprobs(
    model: torch.nn.Module,
    rollouts: Iterable[Any],
    temperature: float | None = None,
    *,
    dtype: torch.dtype | None = None,
    fp32_head: bool | None = None,
    precision: Mapping[str, Any] | None = None,
    ignore_lora_path: bool = False,
    return_entropy: bool = False,
    return_hidden_states: bool = False,
) -> _Rows | tuple[_Rows, ...]:
    """For each rollout, the logprobs of its sampled tokens, with gradients to `model`.

    A rollout is a reply, a trajectory, or a pair of ids and a mask. Shared prefixes are computed
    once. `dtype` is that of the computation, and by default the model's own or its autocast's.
    `temperature`, `fp32_head` and `precision` are by default those of the rollouts' sampling.
    Entropies and hidden states come after the logprobs, in a tuple, if they are asked for.
    """
    sampled = SampledSettings(rollouts := listed(rollouts))
    if fp32_head is None:
        fp32_head = bool(sampled.common("fp32_head", "fp32_head"))
    policy = Policy(model, dtype, fp32_head)
    sequences = read_rollouts(rollouts, policy.spec)
    loaded = None if ignore_lora_path else sampled.loaded_adapter(policy)
    temperatures = sampled.temperatures(sequences) if temperature is None else temperature
    precision = sampled.precision() if precision is None else precision
    forward = TrainingPass(policy, sequences, precision, loaded=loaded)
    scores = forward.run(temperatures, return_entropy)
    columns = [scores.logprobs, scores.entropies, scores.hidden_states][: 2 + return_hidden_states]
    lengths = [len(each.targets) for each in sequences]
    results = [list(column.split(lengths)) for column in columns if column is not None]
    return tuple(results) if len(results) > 1 else results[0]
