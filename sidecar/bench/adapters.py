"""Random LoRA adapters, for the engine to serve and for the trainer to check it with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from sidecar.bench.workloads import Request

_Factors = tuple[torch.Tensor, torch.Tensor]
_STRENGTH = 0.5  # relative to the weight's size; a weak adapter could be skipped unseen


class RandomAdapters:
    """Random LoRA adapters on every projection of the trainer's layers, except the experts'."""

    def __init__(self, trainer: Any, count: int = 0, rank: int = 0) -> None:
        self._trainer, self._rank = trainer, rank
        self._adapters = {f"adapter-{index}": dict(self._draw()) for index in range(count)}

    def load_into(self, engine: Any) -> None:
        for name, layers in self._adapters.items():
            tensors = {
                f"{layer}.lora_{letter}.weight": factor
                for layer, factors in layers.items()
                for letter, factor in zip("AB", factors, strict=True)
            }
            config = {"r": self._rank, "lora_alpha": self._rank, "target_modules": [*layers]}
            engine.load_lora_adapter_from_tensors(name, tensors, config)

    def assign(self, requests: list[Request]) -> list[Request]:
        """Give the prompts an adapter each, in turn. The samples of one prompt share theirs."""
        names: list[str | None] = [*self._adapters] or [None]
        turns: dict[tuple[int, ...], int] = {}
        indices = (turns.setdefault(tuple(each.prompt), len(turns)) for each in requests)
        return [
            request._replace(adapter=names[turn % len(names)])
            for request, turn in zip(requests, indices, strict=True)
        ]

    @contextmanager
    def applied(self, name: str | None) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, factors in self._adapters[name].items() if name else ():
                module = self._trainer.get_submodule(layer)
                stack.enter_context(module.register_forward_hook(partial(_adapt, factors)))
            yield

    def _draw(self) -> Iterator[tuple[str, _Factors]]:
        for name, module in self._trainer.named_modules():
            if name.endswith("_proj") and isinstance(module, torch.nn.Linear):
                weight, (outputs, inputs) = module.weight, module.weight.shape
                down = weight.new_empty(self._rank, inputs).normal_(0, self._rank**-0.5)
                up = weight.new_empty(outputs, self._rank).normal_() * (_STRENGTH * weight.std())
                yield name, (down, up)


def _adapt(factors: _Factors, _: Any, inputs: tuple, output: torch.Tensor) -> torch.Tensor:
    return output + inputs[0] @ factors[0].T @ factors[1].T
