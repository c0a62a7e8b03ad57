"""Random LoRA adapters, for the engine to serve and for the trainer to check it with."""

from typing import Any

import torch

from sidecar.bench.workloads import Request


def load_adapters(engine: Any, trainer: Any, count: int, rank: int) -> None:
    """Give both the same adapters, on every projection of the layers except the experts'."""
    from peft import LoraConfig, functional  # slow to import

    for index in range(count):
        # A weak adapter could be skipped unseen. These are about half as large as the weights.
        config = LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules=".*_proj", init_lora_weights=False
        )
        # If it saw the model's type, PEFT would adapt the experts too.
        name, layers = f"adapter-{index}", torch.nn.ModuleDict({"model": trainer.model})
        functional.inject_adapter_in_model(config, layers, name)
        tensors = {key: each for key, each in layers.state_dict().items() if f".{name}." in key}
        engine.load_lora_adapter_from_tensors(name, tensors, config.to_dict())


def assign_adapters(requests: list[Request], count: int) -> list[Request]:
    """Give the prompts an adapter each, in turn. The samples of one prompt share theirs."""
    prompts = dict.fromkeys(tuple(each.prompt) for each in requests)
    names = {prompt: f"adapter-{turn % count}" for turn, prompt in enumerate(prompts)}
    return [each._replace(adapter=names[tuple(each.prompt)]) for each in requests]


def use_adapter(trainer: Any, name: str | None) -> None:
    if name:
        from peft import functional

        functional.set_adapter(trainer, name)
