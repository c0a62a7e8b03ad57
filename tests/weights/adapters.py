"""Tiny models with LoRA adapters, and the forms in which an engine takes them."""

import pytest

from tests.tiny import GREEDY, Tiny, random_prompt, with_adapter

peft = pytest.importorskip("peft")

PROMPT = random_prompt(50)
CONFIGS = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "qv": {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "mixed": {
        "r": 4, "target_modules": ["up_proj", "down_proj", "k_proj"], "layers_to_transform": [1],
        "rank_pattern": {"down_proj": 20}, "alpha_pattern": {"mlp.up_proj": 1},
    },
}  # fmt: skip


def adapted(tiny, kind="all", **changes):
    return Tiny(with_adapter(tiny.model, peft.LoraConfig(**CONFIGS[kind] | changes)), None)


def parts_of(policy):
    model = policy.model
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return tensors, model.peft_config["default"].to_dict()


def generate(engine, name, params=GREEDY, **more):
    return engine.generate(None, params, PROMPT, return_logprob=True, lora_path=name, **more)
