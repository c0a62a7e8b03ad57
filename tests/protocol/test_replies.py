"""The types that an editor completes are those of real replies."""

import inspect

import msgspec

import sidecar
from sidecar.interface import EngineInterface
from sidecar.protocol.replies import Reply
from tests.tiny import GREEDY, with_thinking_tags


def test_a_reply_has_the_keys_and_the_types_that_are_declared(start_on_cpu, tinies, tmp_path):
    engine = start_on_cpu(
        with_thinking_tags(tinies("qwen3-moe"), tmp_path), enable_return_routed_experts=True,
        enable_return_hidden_states=True, speculative_algorithm="NGRAM",
        disable_adaptive_speculation=True,
    )  # fmt: skip
    everything = {
        "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2,
        "token_ids_logprob": [1], "return_routed_experts": True, "return_entropy": True,
        "return_hidden_states": True, "return_text_in_logprobs": True,
    }  # fmt: skip
    repeats = GREEDY | {"logit_bias": {97: 100}, "max_new_tokens": 24, "thinking_budget": 9}
    sets = GREEDY | {"custom_params": {"return_top_p_token_ids": True}}
    replies = [*engine.generate(["a" * 20, "b"], [repeats, sets], stream=True, **everything)]
    # Converting drops each key that is not declared.
    assert msgspec.convert(replies, list[Reply]) == replies
    declared = Reply.__annotations__["meta_info"].__annotations__
    assert {key for reply in replies for key in reply["meta_info"]} == set(declared)


def test_each_public_method_is_written_once():
    names = {name for name in vars(EngineInterface) if not name.startswith("_")}
    for kind in (sidecar.Engine, sidecar.Client, sidecar.Router):
        for name in names:
            assert getattr(kind, name) is getattr(EngineInterface, name)
            assert inspect.getdoc(getattr(kind, name))
