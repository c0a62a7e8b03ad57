"""Rollouts that share prefixes, and what transformers' own pass gives for them."""

import torch

from sidecar import training
from tests.tiny import make_tiny, random_prompt, save_byte_tokenizer

TEMPERATURE = 0.8
# Between them, these take each branch of each kernel.
ONE_LAYER = {
    "qwen3": {},
    "gemma2": {"layer_types": ["sliding_attention"]},
    "phi3": {"hidden_size": 32},
    "qwen2-moe": {"mlp_only_layers": [], "num_experts": 3},
    "gpt-oss": {"layer_types": ["sliding_attention"], "num_local_experts": 3},
    "deepseek3": {"first_k_dense_replace": 0, "num_key_value_heads": 2},
    "qwen3.5": {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    },
    "gemma4": {
        "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1,
    },
    "gemma4-moe": {"layer_types": ["full_attention"], "num_experts": 3},
    "lfm2-moe": {"num_hidden_layers": 2, "num_experts": 3},
    "falcon-h1": {"mamba_n_heads": 2, "mamba_n_groups": 1},
    "nemotron-h": {
        "num_hidden_layers": 4, "mamba_num_heads": 2, "n_routed_experts": 3,
    },
}  # fmt: skip


def one_layer(folder, family, **overrides):
    """A model that is small enough for Triton's interpreter."""
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 2}
    save_byte_tokenizer(folder)
    return make_tiny(folder, family, **sizes | ONE_LAYER[family] | overrides)


def rollouts(seed=0, scale=1):
    """Two groups behind one system prompt, a second turn, a repeat and a stranger."""

    def tokens(length, salt):
        return random_prompt(length * scale, 100 * seed + salt)

    prompts = [tokens(19, 0) + tokens(length, length) for length in (5, 14)]
    replies = [
        {"prompt_ids": prompt, "output_ids": tokens(length, 20 + length)}
        for prompt in prompts
        for length in (1, 7, 12)
    ]
    turn = replies[1]["prompt_ids"] + replies[1]["output_ids"] + tokens(4, 40)
    return [
        *replies,
        {"prompt_ids": turn, "output_ids": tokens(6, 41)},
        replies[2],
        {"prompt_ids": [7], "output_ids": tokens(3, 42)},
    ]


def theirs(model, replies, temperature=TEMPERATURE):
    """Logprobs and entropies, a sequence at a time."""
    logprobs, entropies, device = [], [], next(model.parameters()).device
    for reply in replies:
        ids = torch.tensor([reply["prompt_ids"] + reply["output_ids"]], device=device)
        start = len(reply["prompt_ids"])
        logits = model(ids[:, :-1], use_cache=False).logits[0, start - 1 :]
        rows = (logits.float() / temperature).log_softmax(1)
        logprobs.append(rows.gather(1, ids[0, start:, None])[:, 0])
        entropies.append(-(rows.exp() * rows).sum(1))
    return logprobs, entropies


def ours(model, replies, **options):
    return training.logprobs(model, replies, TEMPERATURE, return_entropy=True, **options)


def loss_of(logprobs, entropies):
    """Each token has a weight of its own, so that a gradient in the wrong place shows."""
    logprobs, entropies = torch.cat(logprobs), torch.cat(entropies)
    weights = torch.arange(len(logprobs), device=logprobs.device)
    return (logprobs * weights.cos() + 0.5 * entropies * weights.sin()).mean()


def gradients(model, scores):
    model.zero_grad()
    loss_of(*scores).backward()
    return {
        name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad
    }


def assert_same_pass(model, replies, tolerance=1e-4):
    expected, actual = theirs(model, replies), ours(model, replies)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    assert_same_gradients(gradients(model, actual), gradients(model, expected), tolerance)


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    # A key's bias has no effect on a softmax, and so only noise for a gradient.
    floor = 1e-2 * max(each.abs().max() for each in expected.values())
    for name, each in expected.items():
        assert (actual[name] - each).abs().max() <= tolerance * each.abs().max().clamp(floor), name
