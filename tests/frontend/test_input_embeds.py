import math

import pytest
import torch

import sidecar
from tests.tiny import GREEDY, assert_idle, random_prompt


@torch.no_grad()
def assert_greedy_after(tiny, embeds, reply):
    outputs = tiny.model.get_input_embeddings()(torch.tensor(reply["output_ids"]))
    logits = tiny.model(inputs_embeds=torch.cat([embeds, outputs])[None]).logits[0]
    logprobs, tokens = logits[len(embeds) - 1 : -1].log_softmax(1).max(1)
    assert reply["output_ids"] == tokens.tolist()
    given = [row[0] for row in reply["meta_info"]["output_token_logprobs"]]
    assert given == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_embeddings_of_one_length_never_share_kv_with_each_other_or_with_ids(start, tiny):
    engine = start(tiny, chunked_prefill_size=24, max_total_tokens=144)
    batch = 0.15 * torch.randn(3, 40, 64, generator=torch.Generator().manual_seed(0))
    params = GREEDY | {"max_new_tokens": 60, "n": 2}
    engine.generate(None, GREEDY, [0] * 40)
    for _ in range(2):
        replies = engine.generate(None, params, input_embeds=batch, return_logprob=True)
        for embeds, reply in zip(batch.repeat_interleave(2, 0), replies, strict=True):
            assert_greedy_after(tiny, embeds, reply)
            assert (reply["prompt_ids"], reply["meta_info"]["prompt_tokens"]) == ([], 40)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    assert [reply["meta_info"]["cached_tokens"] for reply in replies[:2]] == [0, 40]
    tiny.assert_greedy(engine.generate(None, GREEDY, [0] * 40, return_logprob=True))
    assert_idle(engine)


def test_a_prompts_own_embeddings_give_its_output(cpu_engine, tiny):
    prompt = random_prompt(9)
    embeds = tiny.model.get_input_embeddings()(torch.tensor(prompt))
    expected = cpu_engine.generate(None, GREEDY, prompt)["output_ids"]
    for given in (embeds, embeds.tolist(), embeds.detach().double().numpy()):
        assert cpu_engine.generate(None, GREEDY, input_embeds=given)["output_ids"] == expected


def test_bad_embeddings_are_refused(cpu_engine):
    row = [0.0] * 64
    for arguments, cause in [
        ({"input_embeds": [[0.0] * 63]}, r"row of 64.*\[1, 63\]"),
        ({"input_embeds": row}, "row of 64"),
        ({"input_embeds": []}, "row of 64"),
        ({"input_embeds": [row, [0.0]]}, "row of 64"),
        ({"input_embeds": [["0"] * 64]}, "row of 64"),
        ({"input_embeds": [[math.nan] * 64]}, "finite"),
        ({"input_embeds": [[1e300] * 64]}, "finite"),
        ({"input_embeds": [row] * 512}, "512 tokens"),
        ({"input_embeds": [row], "input_ids": [1]}, "either"),
        ({"input_embeds": [row], "logprob_start_len": 0}, "no token ids to score"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            cpu_engine.generate(**arguments)
