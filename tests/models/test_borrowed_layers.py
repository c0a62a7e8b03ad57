"""Layers of transformers' that need more than our attention: recurrent ones, and indexers."""

import os

import pytest
import transformers

import sidecar
from tests.models.architectures import make_small
from tests.models.test_families import SMALL, check_rollout
from tests.tiny import GREEDY, random_prompt

PAGED = SMALL | {"model_impl": "transformers"}
INDEXED = {
    "deepseek_v32": ("index_topk", "index_n_heads"),
    "qwen4_text": ("indexer_budget", "indexer_n_heads"),
}


def small(model_type, folder, **fields):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return make_small(model_type, folder, **fields)


@pytest.mark.parametrize("model_type", ["olmo_hybrid", "jamba", "mamba2", "qwen3_5_text"])
def test_states_are_shared_cached_and_preempted(start_on_cpu, tmp_path, model_type):
    tiny = small(model_type, tmp_path)
    engine = start_on_cpu(tiny, max_total_tokens=304, **PAGED)
    check_rollout(engine, tiny)
    assert check_rollout(engine, tiny)[-1]["cached_tokens"] >= 48
    with engine.handover((trained := tiny.trained()).model):
        pass
    assert any(x["num_retractions"] for x in check_rollout(engine, trained, max_new_tokens=70))


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
@pytest.mark.parametrize("model_type", ["mamba2", "qwen3_5_text"])
def test_with_our_kernels(start_on_cpu, tmp_path, model_type):
    tiny = small(model_type, tmp_path, **{"mamba2": {"num_hidden_layers": 1}}.get(model_type, {}))
    engine = start_on_cpu(tiny, attention_backend="triton", **PAGED)
    params = GREEDY | {"max_new_tokens": 2}
    tiny.assert_greedy(engine.generate(None, params, random_prompt(16), return_logprob=True))


def test_a_layer_that_ignores_its_cached_state_is_caught(start_on_cpu, tmp_path, monkeypatch):
    tiny, source = small("olmo_hybrid", tmp_path), transformers.models.olmo_hybrid
    rule = source.modeling_olmo_hybrid.torch_chunk_gated_delta_rule
    monkeypatch.setattr(
        source.modeling_olmo_hybrid,
        "torch_chunk_gated_delta_rule",
        lambda *given, **named: rule(*given, **named | {"initial_state": None}),
    )
    with pytest.raises(sidecar.ConfigError, match="does not go on from a cached state"):
        start_on_cpu(tiny, dtype="bfloat16", **PAGED)


def test_16_bits_do_not_hide_tokens_that_are_placed_by_their_row(start_on_cpu, tmp_path):
    with pytest.raises(sidecar.ConfigError, match="other than position_ids"):
        start_on_cpu(small("blenderbot", tmp_path), dtype="bfloat16", **PAGED)


@pytest.mark.parametrize("model_type", INDEXED)
def test_indexed_attention_is_paged_as_far_as_it_is_dense(start_on_cpu, tmp_path, model_type):
    # With few heads, an indexer's scores tie at zero, and a pass's length decides among them.
    budget, heads = INDEXED[model_type]
    tiny = small(model_type, tmp_path, **{budget: 32, heads: 24})
    if "indexed_attention" not in tiny.model.config.layer_types:
        pytest.skip("this transformers needs a mask for its indexer")
    engine = start_on_cpu(tiny, **PAGED)
    assert engine.get_server_info()["context_length"] == 32
    tiny.assert_greedy(engine.generate(None, GREEDY, random_prompt(24), return_logprob=True))
    with pytest.raises(sidecar.ConfigError, match='sparse; pass model_impl="unpaged"'):
        start_on_cpu(tiny, context_length=64, **SMALL)
    tiny.assert_served_by(start_on_cpu(tiny, model_impl="unpaged", **SMALL))


@pytest.mark.parametrize("model_type", ["olmo_hybrid", "apertus"])
def test_joined_tensors_and_single_numbers_reach_a_server(serve_on_threads, tmp_path, model_type):
    tiny = small(model_type, tmp_path)
    client = serve_on_threads(tiny, skip_tokenizer_init=True)
    client.update_weights_from_model((trained := tiny.trained()).model)
    trained.assert_served_by(client)
    client.update_weights_from_disk(str(tiny.path))
    tiny.assert_served_by(client)
