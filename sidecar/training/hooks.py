"""Runs our computation inside the calls of the trainer's modules, so that their hooks fire.

FSDP2 and ZeRO-3 gather a module's parameters for its call, and again when its output's gradient
arrives. DDP and DeepSpeed prepare their backward pass in theirs. For the length of such a call,
the module's `forward` is ours.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module

Tensors = Sequence[Any]  # and None for an absent one


def within(
    modules: Iterable[Module], device: torch.device, function: Callable[..., Tensors], *inputs: Any
) -> Tensors:
    """`function(*inputs)`, within a call of each of `modules`. The first is the outermost."""
    modules = list(modules)
    wrapped = [each.module for each in modules if _is_wrapper(each)]  # they call these themselves
    called = [each for each in modules if _is_wrapper(each) or _has_hooks(each)]
    called = [each for each in called if each not in wrapped]
    if not called:
        return function(*inputs)
    arguments, results = _Parcel(device), _Parcel(device)

    def compute(ticket: torch.Tensor) -> torch.Tensor:
        return _Send.apply(results, *function(*_Receive.apply(arguments, ticket)))

    return _Receive.apply(results, _call_nested(called, compute, _Send.apply(arguments, *inputs)))


@torch.compiler.disable
def _call_nested(
    modules: list[Module], compute: Callable[[torch.Tensor], torch.Tensor], ticket: torch.Tensor
) -> torch.Tensor:
    if not modules:
        return compute(ticket)
    innermost: Any = modules[0]
    while _is_wrapper(innermost):
        innermost = innermost.module
    with _forward_replaced(innermost, partial(_call_nested, modules[1:], compute)):
        # Not `__call__`, in which transformers checkpoints a layer.
        return Module._call_impl(modules[0], ticket)


def _is_wrapper(module: Module) -> bool:
    names = {each.__name__ for each in type(module).__mro__}
    return not names.isdisjoint(["DistributedDataParallel", "DeepSpeedEngine"])


def _has_hooks(module: Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


@contextmanager
def _forward_replaced(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


class _Parcel:
    """Tensors, and later their gradients, while a ticket stands for them in the autograd graph.

    The hooks see only the ticket. They cast what they see, which would round our fp32 values.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._contents: Tensors = ()

    def put(self, contents: Tensors) -> torch.Tensor:
        self._contents = contents
        return torch.zeros(1, device=self.device)

    def take(self) -> Tensors:
        contents, self._contents = self._contents, ()
        return contents


class _Send(torch.autograd.Function):
    """From tensors to their ticket."""

    @staticmethod
    def forward(ctx: Any, parcel: _Parcel, *tensors: Any) -> torch.Tensor:
        ctx.parcel = parcel
        return parcel.put(tensors)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[Any, ...]:
        return None, *ctx.parcel.take()


class _Receive(torch.autograd.Function):
    """From a ticket to its tensors."""

    @staticmethod
    def forward(ctx: Any, parcel: _Parcel, ticket: torch.Tensor) -> tuple[Any, ...]:
        ctx.parcel = parcel
        ctx.set_materialize_grads(False)
        return tuple(None if each is None else each.detach() for each in parcel.take())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, ctx.parcel.put(grads)
