"""XVERSE in plain torch, since transformers lacks it. The dense model computes as Llama does."""

import json

import torch
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.tiny import make_tiny

SPARSE = {"num_experts": 5, "moe_top_k": 3, "num_shared_experts": 2}


class Mixture(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        wide = type(config)(**config.to_dict())
        wide.intermediate_size *= SPARSE["num_shared_experts"]
        self.router = torch.nn.Linear(config.hidden_size, SPARSE["num_experts"], bias=False)
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(SPARSE["num_experts"]))
        self.shared_experts = LlamaMLP(wide)
        for parameter in self.parameters():
            parameter.data.normal_(0, config.initializer_range)

    def forward(self, x):
        top = self.router(x).topk(SPARSE["moe_top_k"])
        shares = torch.zeros_like(self.router(x)).scatter(-1, top.indices, top.values.softmax(-1))
        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        return (outputs * shares[..., None, :]).sum(-1) + self.shared_experts(x)


def make_tiny_xverse(path, is_sparse):
    tiny = make_tiny(path, "llama", num_key_value_heads=4)
    for layer in tiny.model.model.layers if is_sparse else ():
        layer.mlp = Mixture(tiny.model.config)
    tiny.model.config.update(SPARSE if is_sparse else {})
    save_file(tiny.model.state_dict(), path / "model.safetensors")
    # As published: with code of its own, and without the fields that came later.
    config = json.loads((path / "config.json").read_text()) | (SPARSE if is_sparse else {})
    config |= {
        "model_type": "xverse",
        "architectures": ["XverseForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_xverse.XverseForCausalLM"},
    }
    del config["rope_parameters"], config["num_key_value_heads"]
    (path / "config.json").write_text(json.dumps(config))
    return tiny
