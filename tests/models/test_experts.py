"""Updates of a mixture of experts, and the routes that a trainer replays."""

import pytest
import torch
from safetensors.torch import load_file

import sidecar
from tests.tiny import GREEDY, random_prompt, routes_of

PROMPT = random_prompt(41)


def expected_routes(tiny, reply):
    """For every token but the last. A dense layer's are zero."""
    ids, layers = (reply["prompt_ids"] + reply["output_ids"])[:-1], tiny.model.model.layers
    logits = iter(tiny.model(torch.tensor([ids]), output_router_logits=True).router_logits)
    dense = torch.zeros(len(ids), 2, dtype=torch.int64)
    rows = [
        next(logits).topk(2).indices if hasattr(each.mlp, "experts") else dense for each in layers
    ]
    return torch.stack(rows, dim=1).numpy()


@pytest.mark.parametrize("family", ["qwen2-moe", "mixtral"])
def test_routes_are_those_of_transformers_through_groups_cache_hits_and_preemption(
    start, tinies, family
):
    tiny = tinies(family)
    engine = start(
        tiny, enable_return_routed_experts=True, max_total_tokens=200, chunked_prefill_size=30
    )
    params = {"n": 4, "max_new_tokens": 50, "ignore_eos": True}
    replies = engine.generate(None, params, PROMPT, return_routed_experts=True)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    for reply in replies:
        assert (routes_of(reply) == expected_routes(tiny, reply)).all()

    assert "routed_experts" not in engine.generate(None, GREEDY, PROMPT)["meta_info"]
    for new_tokens in (0, 1, 9):
        *_, reply = engine.generate(
            None, GREEDY | {"max_new_tokens": new_tokens}, PROMPT, stream=True,
            return_routed_experts=True, routed_experts_start_len=20,
        )  # fmt: skip
        assert reply["meta_info"]["cached_tokens"] == 32
        assert (routes_of(reply) == expected_routes(tiny, reply)[20:]).all()


def test_a_token_keeps_the_route_that_it_was_sampled_with(start, tinies):
    tiny = tinies("qwen3-moe")
    engine, trained = start(tiny, enable_return_routed_experts=True), tiny.trained()
    params = GREEDY | {"max_new_tokens": 450}
    stream = engine.generate(None, params, PROMPT, stream=True, return_routed_experts=True)
    next(stream)
    engine.pause_generation("retract")
    engine.update_weights_from_model(trained.model)
    engine.continue_generation()
    *_, reply = stream
    before, _ = reply["meta_info"]["weight_versions"]
    turn = len(PROMPT) + before["end"] - 1
    assert (routes_of(reply)[:turn] == expected_routes(tiny, reply)[:turn]).all()
    assert (routes_of(reply)[turn:] == expected_routes(trained, reply)[turn:]).all()


def test_routes_must_be_asked_for_at_start(start_on_cpu, tinies):
    with pytest.raises(sidecar.RequestError, match="needs enable_return_routed_experts"):
        start_on_cpu(tinies("mixtral")).generate(None, GREEDY, PROMPT, return_routed_experts=True)
    with pytest.raises(sidecar.ConfigError, match="needs experts"):
        start_on_cpu(tinies("llama"), enable_return_routed_experts=True)


def test_packed_and_single_experts_mix_and_a_missing_one_is_named(start_on_cpu, tinies):
    tiny = tinies("qwen3-moe")
    engine, singles = start_on_cpu(tiny), load_file(tiny.path / "model.safetensors")
    packed, block = dict(tiny.model.named_parameters()), "model.layers.1.mlp.experts"
    mixed = {name: each for name, each in packed.items() if block not in name}
    mixed |= {name: each for name, each in singles.items() if block in name}
    assert f"{block}.5.up_proj.weight" in mixed and "model.layers.0.mlp.experts.down_proj" in mixed

    with pytest.raises(sidecar.WeightUpdateError, match=f"{block}.0.down_proj.weight comes twice"):
        engine.update_weights_from_tensor(
            mixed | {f"{block}.down_proj": packed[f"{block}.down_proj"]}
        )
    with pytest.raises(sidecar.WeightUpdateError, match=r"shape \[6, 32, 64\].*\[6, 64, 32\]"):
        engine.update_weights_from_tensor({f"{block}.down_proj": packed[f"{block}.down_proj"].mT})
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    last = {f"{block}.5.up_proj.weight": mixed.pop(f"{block}.5.up_proj.weight")}
    engine.update_weights_from_tensor(mixed)
    with pytest.raises(sidecar.EngineStateError, match=f"1 of .*{block}.5.up_proj.weight"):
        engine.generate(None, GREEDY, PROMPT)
    engine.update_weights_from_tensor(last)
    tiny.assert_served_by(engine)
