"""What is particular to models with recurrent layers. The suite of all families has the rest."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sidecar
from tests.tiny import GREEDY, Tiny, assert_idle, make_tiny, random_prompt, saved
from tests.tiny_vision import random_image


@pytest.fixture
def tiny(tinies):
    return tinies("qwen3.5")


EACH_KIND = pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "granite4"])


def generate(engine, prompts, **params):
    return engine.generate(None, GREEDY | params, prompts, return_logprob=True)


@pytest.mark.parametrize(("family", "name"), [("qwen3.5", "linear_attn"), ("granite4", "mamba")])
def test_the_tiny_model_remembers_across_pages(tinies, family, name):
    """Or else a lost state would pass every test."""
    layer, x = getattr(tinies(family).model.model.layers[0], name), torch.randn(1, 48, 64)
    assert (layer(x)[0, -1] - layer(x[:, 16:])[0, -1]).abs().max() > 0.01


@pytest.mark.parametrize("arguments", [{"enable_mixed_chunk": False}, {"chunked_prefill_size": 9}])
@EACH_KIND
def test_each_later_turn_computes_little_more_than_its_new_tokens(start, tinies, family, arguments):
    tiny = tinies(family)
    engine, episodes = start(tiny, **arguments), [random_prompt(30, seed) for seed in range(5)]
    for turn in range(4):
        replies = generate(engine, episodes, max_new_tokens=13 + turn)
        for reply in replies:
            tiny.assert_greedy(reply)
            computed = reply["meta_info"]["prompt_tokens"] - reply["meta_info"]["cached_tokens"]
            assert computed <= (7 + 17 if turn else 30)
        episodes = [x["prompt_ids"] + x["output_ids"] + random_prompt(7, turn) for x in replies]
    assert_idle(engine)


@EACH_KIND
def test_no_state_outlives_its_weights(start, tinies, family):
    engine = start(tiny := tinies(family))
    (reply,) = generate(engine, [random_prompt(60)])
    engine.update_weights_from_model((trained := tiny.trained()).model)
    for each in generate(engine, [reply["prompt_ids"], reply["prompt_ids"] + reply["output_ids"]]):
        trained.assert_greedy(each)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_loses_nothing(engine, tiny, mode):
    params = GREEDY | {"max_new_tokens": 300}
    stream = engine.generate(None, params, random_prompt(40), return_logprob=True, stream=True)
    next(stream)
    engine.pause_generation(mode)
    if mode == "retract":
        engine.release_memory_occupation(["kv_cache"])
        engine.resume_memory_occupation()
    engine.continue_generation()
    *_, reply = stream
    tiny.assert_greedy(reply)


def test_prompts_are_scored_behind_a_cached_state(engine, tiny):
    ids = random_prompt(70)
    generate(engine, ids[:40])
    expected = tiny.logits(ids).log_softmax(1)[range(49, 69), ids[50:]]
    assert engine.logprobs(ids, 50) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "gap"),
    [
        ({"dtype": "bfloat16"}, 0.05),
        ({"kv_cache_dtype": "fp8_e4m3"}, 0.1),
        ({"quantization": "w8a8_int8"}, 0.2),
    ],
)
def test_low_precision(start, tiny, arguments, gap):
    reply = generate(start(tiny, **arguments), random_prompt(50), max_new_tokens=30)
    assert 1e-4 < tiny.gaps(reply).mean() < gap


def test_the_engine_on_interpreted_kernels(start_on_cpu, tinies, interpreted):
    tiny = tinies(
        "qwen3.5", num_key_value_heads=1, linear_num_key_heads=1, linear_num_value_heads=1
    )
    engine = start_on_cpu(tiny, attention_backend="triton")
    tiny.assert_greedy(generate(engine, random_prompt(15), max_new_tokens=3))


def test_a_reward_model(start, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    tiny = make_tiny(tmp_path, "qwen3-next", kind, num_labels=1, pad_token_id=259)
    prompts = [random_prompt(40) + random_prompt(n, n) for n in (1, 20, 30)]
    expected = [tiny.model(torch.tensor([ids]), use_cache=False).logits.item() for ids in prompts]
    engine = start(tiny, skip_tokenizer_init=True)
    assert engine.reward(input_ids=prompts) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_a_published_checkpoint_takes_a_trainer_with_or_without_its_wrapper(
    start_on_cpu, tinies, tmp_path, family
):
    text = copy.deepcopy(tinies(family).model.config)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"), text_config=text.to_dict(), vision_config=vision,
        tie_word_embeddings=text.tie_word_embeddings,
    )  # fmt: skip
    tiny = saved(transformers.AutoModelForImageTextToText.from_config(config).eval(), tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(2, 2)}, file, {"format": "pt"})
    bare = Tiny(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), None)
    assert bare.model.config.model_type == text.model_type

    engines = [start_on_cpu(each, skip_tokenizer_init=True) for each in (tiny, tinies(family))]
    tiny.assert_served_by(engines[0])
    for trained in (tiny.trained(), bare.trained(2)):
        for engine in engines:
            engine.update_weights_from_model(trained.model)
            trained.assert_served_by(engine)
    for engine in engines:
        engine.update_weights_from_disk(tmp_path)
        tiny.assert_served_by(engine)
    bare.model.config.rms_norm_eps = 0.1
    with pytest.raises(sidecar.WeightUpdateError, match="has rms_norm_eps=0.1"):
        engines[0].update_weights_from_model(bare.model)
    with pytest.raises(sidecar.RequestError, match=r"for qwen3_5\w* without enable_multimodal"):
        engines[0].generate(None, GREEDY, [1], image_data=random_image(8, 8))


def test_large_states_lower_the_default_number_of_running_requests(start_on_cpu, tiny, monkeypatch):
    monkeypatch.setattr("sidecar.runner.resolve.total_bytes", lambda _: 2**20)
    info = start_on_cpu(tiny, max_running_requests=None).get_server_info()
    each = 2 * 4 * (4 * 12 * 8 + 19 * 144)  # two layers in fp32: the heads' states, and the ring
    assert info["max_running_requests"] == int(2**18 / each / 1.25) == 8


def test_nemotron_under_an_older_transformers(start_on_cpu, tinies, monkeypatch):
    monkeypatch.setattr("sidecar.models.families.mamba_hybrids.version", lambda _: "5.10.1")
    with pytest.raises(sidecar.ConfigError, match="needs transformers 5.17"):
        start_on_cpu(tinies("nemotron-h"))


def test_what_is_refused(start_on_cpu, tiny, tmp_path):
    with pytest.raises(sidecar.ConfigError, match="divide the recurrent layers' 2 key heads"):
        start_on_cpu(tiny, tp_size=4)
    shutil.copytree(tiny.path, folder := tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"layer_types": ["linear_attention"] * 3})
    )
    with pytest.raises(sidecar.ConfigError, match="must have a full_attention layer"):
        start_on_cpu(folder)
