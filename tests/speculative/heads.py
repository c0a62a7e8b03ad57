"""MTP layers and EAGLE-3 heads on transformers' own layers, and their published files."""

import copy
import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.glm4_moe import modeling_glm4_moe as glm
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.tiny import Tiny, make_tiny

_ONE_LAYER = {
    "qwen3.5": {"layer_types": ["full_attention"]},
    "qwen3.5-moe": {"layer_types": ["full_attention"]},
    "qwen3-next": {"layer_types": ["full_attention"], "mlp_only_layers": []},
    "deepseek3": {"first_k_dense_replace": 0},
    "glm4-moe": {"first_k_dense_replace": 0},
    "glm4-moe-lite": {"mlp_layer_types": ["sparse"]},
}
MTP_FAMILIES = [*_ONE_LAYER]


class Reference(nn.Module):
    """A head, as `read` of the target's outputs, `step` over a whole sequence, and `logits`."""

    def draft(self, target, tokens, steps):
        """The likeliest chain behind `tokens`, and the logits of each of its steps."""
        with torch.no_grad():
            ids = torch.tensor([tokens[:-1]])
            outputs = target.model(ids, use_cache=False, output_hidden_states=True)
        states = self.read(outputs)
        chain, logits = [], []
        for _ in range(steps):
            after = self.step(target, torch.tensor([[*tokens[1:], *chain]]), states)[:, -1:]
            logits.append(self.logits(target, after[0, 0]))
            chain.append(logits[-1].argmax().item())
            states = torch.cat([states, after], dim=1)
        return chain, torch.stack(logits)

    def scramble(self, seed):
        """Norms that are all 1 would hide a swap, and small weights the context."""
        generator = torch.Generator().manual_seed(seed)
        for each in self.parameters():
            noise = torch.randn(each.shape, generator=generator)
            each.data = 1 + 0.3 * noise if each.ndim == 1 else 0.15 * noise
        return self.eval()


class Mtp(Reference):
    def __init__(self, family, folder, seed=1, **overrides):
        super().__init__()
        shape = _ONE_LAYER.get(family, {}) | {"num_hidden_layers": 1} | overrides
        self.backbone, self.folder = make_tiny(folder, family, **shape).model.model, folder
        self.enorm, self.hnorm = (copy.deepcopy(self.backbone.norm) for _ in range(2))
        hidden = self.backbone.config.hidden_size
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.scramble(seed)

    def read(self, outputs):
        return outputs.last_hidden_state

    def step(self, target, tokens, states):
        embedded = target.get_input_embeddings()(tokens)
        x = self.fc(torch.cat([self.enorm(embedded), self.hnorm(states)], dim=2))
        return self.backbone(inputs_embeds=x, use_cache=False).last_hidden_state

    def logits(self, target, state):
        return target.lm_head(state)

    def published(self, target, number=None):
        """Its tensors as checkpoints name them, with each expert apart."""
        layer = {}
        for name, x in self.backbone.layers[0].state_dict().items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                kinds = name.rpartition(".")[2].split("_")[:-1]
                for i, expert in enumerate(x):
                    for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                        layer[f"mlp.experts.{i}.{kind}_proj.weight"] = part
            else:
                layer[name] = x
        around = self.enorm, self.hnorm, self.fc, self.backbone.norm
        if "qwen" in target.config.model_type:
            root, prefix = "mtp.", "mtp.layers.0."
            names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
        else:
            number = target.config.num_hidden_layers if number is None else number
            root = prefix = f"model.layers.{number}."
            names = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
            names += ["embed_tokens", "shared_head.head"]
            around += target.model.embed_tokens, target.lm_head
        tensors = {f"{root}{n}.weight": x.weight for n, x in zip(names, around, strict=True)}
        tensors |= {prefix + name: x for name, x in layer.items()}
        return {name: x.detach().clone() for name, x in tensors.items()}


def with_tensors(tiny, tensors, folder):
    """The checkpoint, with a second shard that has `tensors`."""
    shutil.copytree(tiny.path, folder, dirs_exist_ok=True)
    first = (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    save_file(tensors, folder / "mtp.safetensors", {"format": "pt"})
    places = dict.fromkeys(load_file(first), first.name) | dict.fromkeys(tensors, "mtp.safetensors")
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return Tiny(tiny.model, folder)


class Eagle3(Reference):
    """`taps` index transformers' `hidden_states`. `stated` goes into its config."""

    def __init__(
        self, target, taps, num_outputs=96, hidden=64, has_embedding=False, seed=1, **stated
    ):
        super().__init__()
        self.taps, self.stated, width = taps, stated, target.config.hidden_size
        self.vocab_size, is_qwen = target.config.vocab_size, stated.get("model_type") == "qwen3"
        self.config = config = (transformers.Qwen3Config if is_qwen else llama.LlamaConfig)(
            vocab_size=self.vocab_size, hidden_size=hidden, intermediate_size=96, head_dim=32,
            num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, rope_theta=300.0,
            attn_implementation="sdpa",
        )  # fmt: skip
        self.midlayer = (qwen3.Qwen3DecoderLayer if is_qwen else llama.LlamaDecoderLayer)(config, 0)
        self.rotary_emb = llama.LlamaRotaryEmbedding(config)
        if share := stated.get("partial_rotary_factor"):  # which Llama's code ignores
            config.rope_parameters["partial_rotary_factor"], config.use_qk_norm = share, False
            self.midlayer.self_attn = glm.Glm4MoeAttention(config, 0)
            self.rotary_emb = glm.Glm4MoeRotaryEmbedding(config)
        for kind, size in {"q": 64, "k": 32, "v": 32}.items():
            setattr(
                self.midlayer.self_attn, f"{kind}_proj", nn.Linear(2 * hidden, size, bias=False)
            )
        self.midlayer.hidden_norm, self.norm = (llama.LlamaRMSNorm(hidden) for _ in range(2))
        self.fc = nn.Linear(len(taps) * width, hidden, bias=False)
        self.embed_tokens = nn.Embedding(self.vocab_size, hidden) if has_embedding else None
        self.lm_head = nn.Linear(hidden, num_outputs, bias=False) if num_outputs else None
        whole = len(taps) * width
        self.input_norm = llama.LlamaRMSNorm(whole) if stated.get("norm_before_fc") else None
        self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(width) for _ in taps if "fc_norm" in stated)
        if num_outputs:
            order = torch.randperm(self.vocab_size, generator=torch.Generator().manual_seed(seed))
            ids = order[:num_outputs].sort().values
            self.register_buffer("d2t", ids - torch.arange(num_outputs))
            self.register_buffer("t2d", torch.isin(torch.arange(self.vocab_size), ids))
        self.scramble(seed)

    def read(self, outputs):
        streams = [outputs.hidden_states[each] for each in self.taps]
        if self.fc_norm:
            streams = [norm(x) for norm, x in zip(self.fc_norm, streams, strict=True)]
        joined = torch.cat(streams, dim=2)
        return self.fc(self.input_norm(joined) if self.input_norm else joined)

    def step(self, target, tokens, states):
        layer, table = self.midlayer, self.embed_tokens or target.get_input_embeddings()
        normed = layer.hidden_norm(states)
        pairs = torch.cat([layer.input_layernorm(table(tokens)), normed], dim=2)
        angles = self.rotary_emb(states, torch.arange(states.shape[1])[None])
        x = normed if self.stated.get("norm_before_residual") else states
        seen = torch.ones(states.shape[1], states.shape[1], dtype=torch.bool).tril()
        seen = seen.triu(1 - self.stated.get("sliding_window", len(seen)))[None, None]
        x = x + layer.self_attn(pairs, position_embeddings=angles, attention_mask=seen)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x) if self.stated.get("norm_output") else x

    def logits(self, target, state):
        state = state if self.stated.get("norm_output") else self.norm(state)
        if not self.lm_head:
            return target.lm_head(state)
        whole = torch.full((self.vocab_size,), -torch.inf)
        return whole.masked_scatter(self.t2d, self.lm_head(state))

    def save(self, folder):
        """As the authors do, or with `speculators_model_type` as that library does."""
        layer, tensors = self.config.to_dict(), self.state_dict()
        own = {"draft_vocab_size": self.lm_head and self.lm_head.out_features} | self.stated
        folder.mkdir(exist_ok=True)
        if "speculators_model_type" in own:
            own.pop("model_type", None)
            config = own | {
                "architectures": ["Eagle3DraftModel"],
                "transformer_layer_config": layer,
            }
            renamed = {name.replace("midlayer", "layers.0"): x for name, x in tensors.items()}
            save_file(renamed, folder / "model.safetensors")
        else:
            config = layer | own | {"architectures": ["LlamaForCausalLMEagle3"]}
            torch.save(tensors, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)
