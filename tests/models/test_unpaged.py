"""A decoder whose layers cannot use our pages runs one sequence at a time, and says so."""

import pytest
import torch

import sidecar
from tests.internals import core_of
from tests.models.architectures import make_small
from tests.models.test_families import SMALL, check_rollout
from tests.tiny import GREEDY, random_prompt

UNPAGED = SMALL | {"model_impl": "unpaged"}


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return make_small("bloom", tmp_path_factory.mktemp("bloom"))


def sequences_of(engine):
    return core_of(engine).call(lambda core: len(core.executor.runner._sequences))


@pytest.mark.parametrize("mixes", [False, True])
def test_groups_preemption_and_handover(start, bloom, mixes):
    engine = start(bloom, max_total_tokens=304, enable_mixed_chunk=mixes, **UNPAGED)
    check_rollout(engine, bloom)
    with engine.handover((trained := bloom.trained()).model):
        assert sequences_of(engine) == 0
    assert any(x["num_retractions"] for x in check_rollout(engine, trained, max_new_tokens=90))
    params = {"n": 3, "max_new_tokens": 6, "temperature": 0.7}
    for reply in engine.generate(None, params, random_prompt(20), return_logprob=True):
        trained.assert_logprobs(reply, temperature=0.7)


def test_prompts_are_scored(start, bloom):
    prompts = [random_prompt(30), random_prompt(9, seed=1)]
    replies = start(bloom, **UNPAGED).generate(
        None, GREEDY, prompts, return_logprob=True, logprob_start_len=4
    )
    for ids, reply in zip(prompts, replies, strict=True):
        expected = bloom.logits(ids).log_softmax(1)[range(4, len(ids) - 1), ids[5:]]
        scores = [row[0] for row in reply["meta_info"]["input_token_logprobs"]][-len(expected) :]
        assert scores == pytest.approx(expected.tolist(), abs=1e-4)


def test_no_cache_outlives_its_weights(start_on_cpu, bloom):
    engine, trained = start_on_cpu(bloom, **UNPAGED), bloom.trained()
    params = GREEDY | {"max_new_tokens": 300}
    stream = engine.generate(None, params, random_prompt(20), return_logprob=True, stream=True)
    next(stream)
    engine.pause_generation("in_place")
    engine.update_weights_from_model(trained.model)
    engine.continue_generation()
    *_, reply = stream
    assert bloom.gaps(reply)[0] < 1e-4 and trained.gaps(reply)[-5:].max() < 1e-4


@pytest.mark.parametrize(
    ("model_type", "warning"),
    [
        ("bloom", "usual shape.*one sequence at a time, with"),
        ("bart", "position_ids.*one sequence at a time, with"),  # found with the weights
        ("recurrent_gemma", "again for each token"),  # its layers keep their states
        ("roberta", "again for each token"),
    ],
)
def test_it_says_that_it_is_slow(start_on_cpu, tmp_path, model_type, warning):
    tiny = make_small(model_type, tmp_path)
    with pytest.warns(UserWarning, match=warning):
        engine = start_on_cpu(tiny, **SMALL)
    prompt = [5, 258, *random_prompt(30)]  # with the pad id
    tiny.assert_greedy(engine.generate(None, GREEDY, prompt, return_logprob=True))
    with pytest.raises(sidecar.RequestError, match="not input_embeds"):
        engine.generate(None, GREEDY, input_embeds=torch.zeros(3, 64))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("xlm", {}, "not causal"),
        ("rembert", {"is_decoder": False}, "not causal"),
        ("rwkv", {}, "rescales its weights"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(
    start_on_cpu, tmp_path, model_type, fields, reason, dtype
):
    with pytest.raises(sidecar.ConfigError, match=f"{model_type}' cannot run: .*{reason}"):
        start_on_cpu(make_small(model_type, tmp_path, **fields), dtype=dtype, **SMALL)


@pytest.mark.parametrize(
    "argument",
    [
        {"speculative_algorithm": "NGRAM"},
        {"enable_deterministic_inference": True},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"attention_backend": "triton"},
    ],
)
def test_what_needs_pages_is_refused(start_on_cpu, bloom, argument):
    with pytest.raises(sidecar.ConfigError, match=next(iter(argument))):
        start_on_cpu(bloom, **SMALL | argument)


@pytest.mark.parametrize("model_type", ["minimax", "xglm", "mamba"])
@pytest.mark.filterwarnings("ignore:.*one sequence at a time")
def test_16_bits(start_on_cpu, tmp_path, model_type):
    tiny = make_small(model_type, tmp_path)
    engine = start_on_cpu(tiny, dtype="bfloat16", **SMALL)
    reply = engine.generate(None, GREEDY, random_prompt(40), return_logprob=True)
    assert tiny.gaps(reply).median() < 0.1
