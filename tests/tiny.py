"""Tiny seeded transformers models. They are the independent answer that the engine is held to."""

import base64
import copy
import pickle
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

VOCAB = 264  # a little more than the tokenizer has
BOS, EOS, TOOL = 256, 257, 258
NUM_TOKENIZER_IDS = 259

LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
}  # fmt: skip

ALTERNATING = ["full_attention", "sliding_attention"]

YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 3.0], "long_factor": [4.0] * 6,
}  # fmt: skip
GEMMA = {
    "sliding_window": 24, "layer_types": ALTERNATING, "query_pre_attn_scalar": 24,
    "tie_word_embeddings": True, "final_logit_softcapping": 4.0,
}  # fmt: skip
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
NO_GROUPS = {"num_key_value_heads": None}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12,
    "linear_value_head_dim": 8, "partial_rotary_factor": 0.5, "num_hidden_layers": 3,
}  # fmt: skip
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 48}
GROUPED_EXPERTS = {
    "n_routed_experts": 9, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2,
    "moe_intermediate_size": 32, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5,
}  # fmt: skip
LATENT = GROUPED_EXPERTS | {
    "num_key_value_heads": None, "head_dim": 8, "kv_lora_rank": 24, "q_lora_rank": 32,
    "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12,
}  # fmt: skip
GEMMA4 = {
    "sliding_window": 24, "layer_types": ALTERNATING[::-1], "global_head_dim": 32,
    "tie_word_embeddings": True, "final_logit_softcapping": 4.0,
}  # fmt: skip
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 8}

FAMILIES = {
    "llama": ("llama", {}),
    "llama3-tied": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "ministral": ("ministral", {"sliding_window": 24, "layer_types": ALTERNATING}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"hidden_size": 48}),
    "qwen3-tied": ("qwen3", {"hidden_size": 48, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "llama-linear-rope": ("llama", {"rope_parameters": LINEAR_ROPE}),
    # Of transformers' kinds of attention, "sdpa" leaves the soft cap out.
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": {
        "full_attention": LINEAR_ROPE,
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }}),
    "phi3": ("phi3", {
        "sliding_window": 24, "pad_token_id": None, "rope_parameters": LONG_ROPE,
        "max_position_embeddings": 2048, "original_max_position_embeddings": 512,
    }),
    "qwen2-moe": ("qwen2_moe", EXPERTS | {
        "shared_expert_intermediate_size": 48, "mlp_only_layers": [0],
    }),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 24}),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED_EXPERT | {"mlp_only_layers": [0]}),
    "deepseek2": ("deepseek_v2", LATENT | {
        "q_lora_rank": None, "topk_method": "group_limited_greedy", "n_shared_experts": 2,
    }),
    "deepseek3": ("deepseek_v3", LATENT | {
        "attention_bias": True, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    }),
    "glm4-moe": ("glm4_moe", GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True}),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT | {
        "rope_interleave": False, "v_head_dim": 32, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": False, "num_key_value_heads": 4,
    }),
    "gpt-oss": ("gpt_oss", {
        "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24,
        "rope_parameters": YARN,
    }),
    "gemma4": ("gemma4_text", GEMMA4 | {
        "num_hidden_layers": 4, "layer_types": ALTERNATING[::-1] * 2, "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB,
        "use_double_wide_mlp": True,
    }),
    "gemma4-moe": ("gemma4_text", GEMMA4 | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "enable_moe_block": True,
        "num_global_key_value_heads": 1, "num_experts": 4, "top_k_experts": 2,
        "moe_intermediate_size": 32,
    }),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "lfm2-moe": ("lfm2_moe", EXPERTS | {
        "layer_types": ["full_attention", "conv"], "num_dense_layers": 1,
        "routed_scaling_factor": 1.5,
    }),
    "granite4": ("granitemoehybrid", MAMBA | {
        "layer_types": ["linear_attention", "full_attention"], "num_local_experts": 4,
        "intermediate_size": 32, "shared_intermediate_size": 48, "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.3,
        "mamba_n_groups": 1, "mamba_proj_bias": True,
    }),
    "falcon-h1": ("falcon_h1", MAMBA | {
        "mamba_d_ssm": 32, "mamba_rms_norm": True, "ssm_multipliers": [0.9, 1.2, 1.4, 1.6, 0.7],
        "embedding_multiplier": 2.0, "lm_head_multiplier": 0.7, "time_step_limit": (0.003, 0.05),
        "key_multiplier": 0.6, "attention_in_multiplier": 1.2, "attention_out_multiplier": 0.8,
        "ssm_in_multiplier": 0.9, "ssm_out_multiplier": 1.1, "mlp_multipliers": [1.3, 0.7],
    }),
    "nemotron-h": ("nemotron_h", {
        "hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "mamba_num_heads": 4,
        "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 12, "chunk_size": 8,
        "n_routed_experts": 4, "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32, "moe_latent_size": 16,
    }),
    # These run on transformers' layers.
    "gpt2": ("gpt2", {
        "tie_word_embeddings": True, "scale_attn_by_inverse_layer_idx": True,
    } | NO_GROUPS),
    "stablelm": ("stablelm", {"use_qkv_bias": True, "qk_layernorm": True}),
    "gpt-neox": ("gpt_neox", NO_GROUPS),
    "granite": ("granite", {
        "logits_scaling": 2.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0,
    }),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": None}),
    "llama4": ("llama4_text", {
        "num_local_experts": 2, "intermediate_size_mlp": 96, "no_rope_layer_interval": 2,
        "attention_chunk_size": 256,
    }),
}  # fmt: skip

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
WIDE_HEADS = {"head_dim": 128, "initializer_range": 0.08}
WIDE_LAYERS = {
    "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "head_dim": 128,
    "initializer_range": 0.015,
}  # fmt: skip
WIDE_LATENT = WIDE_LAYERS | {
    "num_attention_heads": 32, "head_dim": 64, "kv_lora_rank": 512, "q_lora_rank": 256,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
}  # fmt: skip
SMALL = {"device": "cpu", "random_seed": 0, "max_total_tokens": 4096, "max_running_requests": 32}


@dataclass
class Tiny:
    model: transformers.PreTrainedModel
    path: Path

    def __getstate__(self):
        """For other ranks. transformers leaves things in a model that cannot be pickled."""
        model = self.model
        tensors = pickle.dumps(model.state_dict())  # or each would take a file descriptor
        return vars(self) | {"model": (type(model), model.config, tensors)}

    def __setstate__(self, state):
        kind, config, tensors = state["model"]
        vars(self).update(state, model=kind(config).eval())
        self.model.load_state_dict(pickle.loads(tensors))

    @torch.no_grad()
    def logits(self, ids):
        inputs = torch.tensor([list(ids)], device=self.model.device)
        return self.model(inputs, use_cache=False).logits[0].double().cpu()

    def output_logprobs(self, reply, temperature=1.0):
        """The whole distribution behind each output token."""
        logits = self.logits(reply["prompt_ids"] + reply["output_ids"])
        return (logits[len(reply["prompt_ids"]) - 1 : -1] / temperature).log_softmax(1)

    def gaps(self, reply, temperature=1.0):
        rows = reply["meta_info"]["output_token_logprobs"]
        assert [row[1] for row in rows] == reply["output_ids"]
        expected = self.output_logprobs(reply, temperature)[range(len(rows)), reply["output_ids"]]
        return (torch.tensor([row[0] for row in rows]) - expected).abs()

    def assert_logprobs(self, reply, temperature=1.0, tolerance=1e-4):
        assert self.gaps(reply, temperature).max() < tolerance

    def assert_prompt_logprobs(self, reply):
        ids = reply["prompt_ids"]
        expected = self.logits(ids).log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
        scored = [row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]
        assert scored == pytest.approx(expected, abs=1e-4)

    def assert_greedy(self, reply, tolerance=1e-4):
        assert reply["output_ids"] == self.output_logprobs(reply).argmax(1).tolist()
        self.assert_logprobs(reply, tolerance=tolerance)

    def assert_served_by(self, engine):
        prompt = random_prompt(40, seed=7)
        self.assert_greedy(engine.generate(None, GREEDY, prompt, return_logprob=True))

    def trained(self, seed=1):
        """The same model after a large step."""
        model, generator = copy.deepcopy(self.model), torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator).to(parameter)
            spread = parameter.data.std() if parameter.numel() > 1 else 1
            parameter.data += 0.3 * spread * noise
        return Tiny(model, self.path)


def make_tiny(path, family, auto_class=transformers.AutoModelForCausalLM, **overrides):
    model_type, traits = FAMILIES[family]
    shape = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "max_position_embeddings": 512, "initializer_range": 0.15, "tie_word_embeddings": False,
        "bos_token_id": BOS, "eos_token_id": EOS,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(shape | traits | overrides)
    )
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval()
    return saved(model, path)


def saved(model, path):
    for name, parameter in model.state_dict().items():
        if name.endswith("dt_bias"):  # as initialised it forgets at once, which hides a lost state
            parameter.uniform_(-7, -3)
        elif name.endswith(".D"):  # Mamba's path around its state would drown the state out
            parameter.uniform_(0.02, 0.05)
        # Norms start at 1 and biases at 0, which hides a skipped one.
        elif parameter.ndim == 1 or name.endswith("_bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(path)
    return Tiny(model, path)


def save_byte_tokenizer(path, adds_bos=False):
    """One token for each byte, so most characters outside ASCII span several tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<tool>"])
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(path)


def with_thinking_tags(tiny, folder):
    """`<think>` is 259, and `</think>` 260."""
    shutil.copytree(tiny.path, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return Tiny(tiny.model, folder)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def state_of(engine):
    return engine.get_server_info()["internal_states"][0]


def assert_idle(engine):
    state = state_of(engine)
    assert (state["num_running_reqs"], state["num_waiting_reqs"]) == (0, 0)
    assert state["num_used_tokens"] == 0


def with_adapter(model, config, step=0.1, **more_configs):
    """A PEFT model over a copy of `model`, after a large step on all that it would train."""
    import peft

    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for name, each in more_configs.items():
        adapted.add_adapter(name, each)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad or "lora_" in name:
            parameter.data += step * torch.randn_like(parameter)
    return adapted.eval()


def with_adapted_experts(tiny):
    """LoRA on the routers and the packed experts, which PEFT wraps as parameters."""
    import peft

    targets = ["gate.weight", "gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets)
    return with_adapter(tiny.model, config)


def routes_of(reply, layers=2, choices=2):
    data = base64.b64decode(reply["meta_info"]["routed_experts"])
    return np.frombuffer(data, np.int32).reshape(-1, layers, choices)
