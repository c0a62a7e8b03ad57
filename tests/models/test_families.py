"""Every family keeps the whole contract. On a GPU, that is with CUDA graphs."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import sidecar
from tests.internals import core_of
from tests.tiny import (
    FAMILIES,
    GREEDY,
    LINEAR_ROPE,
    YARN,
    assert_idle,
    make_tiny,
    random_prompt,
    save_byte_tokenizer,
    saved,
)
from tests.tiny_vision import CONFIGS as VISION_FAMILIES
from tests.tiny_vision import make_tiny_vision, random_image
from tests.xverse import make_tiny_xverse

SYSTEM = random_prompt(37, seed=1)
PROMPTS = [*[SYSTEM + random_prompt(30, seed=2)] * 3, SYSTEM + [7] * 11, [4], random_prompt(90)]
# transformers' experts make the host wait.
WITHOUT_GRAPHS = {"olmoe"}
BORROWED = [*FAMILIES][[*FAMILIES].index("gpt2") :]
SMALL = {"skip_tokenizer_init": True, "max_running_requests": 8, "chunked_prefill_size": 50}


@pytest.fixture(scope="module")
def models(tinies, tmp_path_factory):
    @functools.cache
    def get(family):
        if family in FAMILIES:
            return tinies(family)
        if family in VISION_FAMILIES:
            return make_tiny_vision(tmp_path_factory.mktemp(family), family)
        return make_tiny_xverse(tmp_path_factory.mktemp(family), family == "xverse-moe")

    return get


def check_rollout(engine, tiny, **params):
    prompts, judges, extra = [*PROMPTS], [tiny] * len(PROMPTS), {}
    if hasattr(tiny, "seeing"):
        images = [random_image(40, 24), random_image(20, 28, seed=1)]
        prompts, judges = (
            [*prompts, SYSTEM + tiny.prompt_with(images)],
            [*judges, tiny.seeing(images)],
        )
        extra = {"image_data": [None] * len(PROMPTS) + [images]}
    replies = engine.generate(None, GREEDY | params, prompts, return_logprob=True, **extra)
    for judge, reply in zip(judges, replies, strict=True):
        judge.assert_greedy(reply)
    assert_idle(engine)
    return [reply["meta_info"] for reply in replies]


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
@pytest.mark.parametrize("family", [*FAMILIES, "xverse", "xverse-moe", *VISION_FAMILIES])
def test_parity_cache_update_and_release(start, device, models, family):
    tiny = models(family)
    # Rows of these grow slowly, as their windows are freed.
    pool, length = (352, 200) if family.endswith("-images") else (304, 70)
    options = {"enable_multimodal": family in VISION_FAMILIES, "max_total_tokens": pool}
    engine = start(tiny, enable_memory_saver=True, **SMALL | options)
    has_graphs = engine.get_server_info()["cuda_graph_max_bs"] > 0
    assert has_graphs == (device == "cuda" and family not in WITHOUT_GRAPHS)
    check_rollout(engine, tiny)
    # This pool evicts the last page of a prompt with images, and with it a hybrid's state.
    least = 32 if family.startswith("qwen3_5") else 48
    assert check_rollout(engine, tiny)[-1]["cached_tokens"] >= least

    trained = tiny.trained()
    with engine.handover(trained.model):
        pass
    assert any(
        each["num_retractions"] for each in check_rollout(engine, trained, max_new_tokens=length)
    )
    assert engine.verify_weights(trained.model) == []

    # Under the names of the checkpoint, which for some differ from those of the module.
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor(load_file(tiny.path / "model.safetensors"))
    check_rollout(engine, tiny)


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
@pytest.mark.parametrize(
    "family",
    ["gemma2", "gemma3", "gemma4", "phi3", "qwen2", "deepseek3", "gpt-oss", "lfm2", "falcon-h1"],
)
def test_any_family_runs_on_the_layers_of_transformers_when_asked(start, tinies, family):
    check_rollout(start(tinies(family), model_impl="transformers", **SMALL), tinies(family))


@pytest.mark.parametrize("family", ["gemma4-moe", "gpt-oss", "falcon-h1"])
def test_over_interpreted_kernels(start_on_cpu, tinies, family, interpreted):
    """Heads that differ by layer, sinks, and a scan."""
    engine, params = start_on_cpu(tinies(family), attention_backend="triton"), {"max_new_tokens": 2}
    reply = engine.generate(None, GREEDY | params, random_prompt(17), return_logprob=True)
    tinies(family).assert_greedy(reply)


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "lfm2", "falcon-h1"])
@pytest.mark.parametrize("arguments", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8_e4m3"}])
def test_in_low_precision(start, tinies, family, arguments):
    params = GREEDY | {"max_new_tokens": 30}
    reply = start(tinies(family), **arguments).generate(None, params, SYSTEM, return_logprob=True)
    assert 1e-5 < tinies(family).gaps(reply).median() < 0.15


def test_gpt_oss_clamps_its_experts(start, tinies):
    """As initialised, no value reaches the limit."""
    tiny, engine = tinies("gpt-oss").trained(), start(tinies("gpt-oss"))
    for layer in tiny.model.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 5
        layer.mlp.experts.down_proj.data /= 25
    engine.update_weights_from_model(tiny.model)
    tiny.assert_served_by(engine)


@pytest.mark.parametrize(
    "change",
    [{"hidden_act": "relu"}, {"rope_parameters": LINEAR_ROPE | {"rope_type": "dynamic"}}],
)
def test_what_we_lack_runs_on_the_layers_of_transformers(start_on_cpu, tmp_path, change):
    save_byte_tokenizer((tiny := make_tiny(tmp_path, "llama", **change)).path)
    with pytest.raises(sidecar.ConfigError, match='model_impl="transformers"'):
        start_on_cpu(tiny)
    tiny.assert_served_by(start_on_cpu(tiny, model_impl="transformers"))


def save_random(path, model_type, **fields):
    shape = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **shape | fields)
    config.save_pretrained(path)
    return config


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("bloom", {}, "no attention of the usual shape|attention interface"),
        ("xglm", {}, "attention interface"),
        ("roc_bert", {"intermediate_size": 8, "enable_shape": False}, "not causal"),
        ("minimax", {"num_key_value_heads": 2, "intermediate_size": 8}, "keep a state that"),
        ("t5", {}, "an encoder beside its decoder"),
    ],
)
def test_a_decoder_that_cannot_work_is_refused_with_the_reason(
    start_on_cpu, tmp_path, model_type, fields, reason
):
    save_random(tmp_path, model_type, **fields)
    with pytest.raises(sidecar.ConfigError, match=f"{model_type}' cannot run.*({reason})"):
        start_on_cpu(tmp_path, load_format="dummy", model_impl="transformers", **SMALL)


def test_layers_that_mix_tokens_outside_attention_are_caught(start_on_cpu, tinies, monkeypatch):
    tiny, mlp = tinies("stablelm"), transformers.models.stablelm.modeling_stablelm.StableLmMLP
    plain = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: plain(self, x.cumsum(1)))
    with pytest.raises(sidecar.ConfigError, match="mixes tokens outside attention"):
        start_on_cpu(tiny, model_impl="transformers")


@pytest.mark.parametrize("family", BORROWED)
def test_layers_that_make_the_host_wait_are_never_captured(start_on_cpu, tinies, family):
    core = core_of(start_on_cpu(tinies(family)))
    can = core.call(lambda core: core.executor.runner.decoder.model.can_be_captured)
    assert can == (family not in WITHOUT_GRAPHS)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "qwen3-moe"])
def test_reward_models(start, tmp_path, family):
    auto_class = transformers.AutoModelForSequenceClassification
    tiny = make_tiny(tmp_path, family, auto_class, num_labels=1, pad_token_id=259)
    expected = [tiny.model(torch.tensor([ids])).logits.item() for ids in PROMPTS]
    assert start(tiny, **SMALL).reward(input_ids=PROMPTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("wrapper", "family"), [("gemma3", "gemma3"), ("mistral3", "mistral"), ("gemma4", "gemma4")]
)
def test_the_text_of_a_model_with_a_vision_tower(start_on_cpu, tinies, tmp_path, wrapper, family):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 8}
    vision |= {"num_attention_heads": 2, "patch_size": 4}
    # Gemma's has a soft cap on logits, which the whole model does not apply.
    text, more = tinies(family).model.config.to_dict(), {"tie_word_embeddings": "gemma" in family}
    more["image_token_id" if wrapper == "gemma4" else "image_token_index"] = 260
    if wrapper == "gemma3":
        more["mm_tokens_per_image"] = 4
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=vision, **more
    )
    torch.manual_seed(0)
    tiny = saved(transformers.AutoModelForImageTextToText.from_config(config).eval(), tmp_path)
    engine = start_on_cpu(tiny, **SMALL)
    tiny.assert_served_by(engine)
    engine.update_weights_from_model((trained := tiny.trained()).model)
    trained.assert_served_by(engine)
    with pytest.raises(sidecar.RequestError, match=f"no image_data or video_data for {wrapper}"):
        engine.generate(None, GREEDY, [1], image_data=random_image(8, 8))
    with pytest.raises(sidecar.RequestError, match="placeholders for images"):
        engine.generate(None, GREEDY, [1, 260, 2])
    if wrapper == "mistral3":
        with pytest.raises(sidecar.ConfigError, match=f"takes no images for {wrapper}"):
            start_on_cpu(tiny, enable_multimodal=True)


def test_rope_decides_how_long_a_context_may_be(start_on_cpu, tinies):
    with pytest.raises(sidecar.ConfigError, match="513 exceeds the model's 512"):
        start_on_cpu(tinies("phi3"), context_length=513)
    tiny = tinies("qwen3-yarn", max_position_embeddings=64)
    engine = start_on_cpu(tiny, context_length=512)
    tiny.assert_greedy(engine.generate(None, GREEDY, random_prompt(300), return_logprob=True))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": 3.0}),
        ("qwen3-moe", {"num_experts_per_tok": 3}),
        ("granite", {"logits_scaling": 1.0}),
        ("deepseek3", {"routed_scaling_factor": 1.0}),
        ("gpt-oss", {"num_experts_per_tok": 1}),
        ("gemma4-moe", {"top_k_experts": 1}),
        ("llama4", {"attention_chunk_size": 32}),
        ("granite4", {"position_embedding_type": "rope"}),
        ("falcon-h1", {"ssm_multipliers": [1.0] * 5}),
        ("nemotron-h", {"time_step_limit": [0.0, 0.01]}),
    ],
)
def test_weights_that_go_with_another_computation_are_refused(
    start_on_cpu, tinies, tmp_path, family, change
):
    tiny = tinies(family)
    shutil.copytree(tiny.path, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(sidecar.WeightUpdateError, match=f"has {min(change)}="):
        start_on_cpu(tiny).update_weights_from_disk(tmp_path)


def test_an_override_in_the_old_spelling_never_loses_the_base_of_the_rope(start_on_cpu, tinies):
    tiny = tinies("qwen3-yarn")
    scaling = {key: value for key, value in YARN.items() if key != "rope_theta"}
    for override in ({"rope_scaling": scaling}, {"rope_theta": 50.0}):
        with pytest.raises(sidecar.ConfigError, match="give the whole rope"):
            start_on_cpu(tiny, json_model_override_args=override)
    whole = {"rope_scaling": scaling, "rope_theta": YARN["rope_theta"]}
    tiny.assert_served_by(start_on_cpu(tiny, json_model_override_args=whole))


def test_another_family_or_tower_with_the_same_tensors_is_refused(start_on_cpu, models):
    with pytest.raises(sidecar.WeightUpdateError, match="has attention_multiplier="):
        start_on_cpu(models("llama")).update_weights_from_model(models("granite").model)
    engine, other = start_on_cpu(models("qwen2_5_vl")), models("qwen2_5_vl").trained().model
    other.config.vision_config.window_size = 32
    with pytest.raises(sidecar.WeightUpdateError, match="has window_size="):
        engine.update_weights_from_model(other)


def test_in_half_precision_borrowed_layers_keep_their_own_dtypes(start_on_cpu, tinies, monkeypatch):
    tiny = tinies("deepseek3")
    kind, name = type(tiny.model), "model.layers.1.mlp.gate.weight"
    monkeypatch.setattr(kind, "_keep_in_fp32_modules_strict", ["gate.weight"])
    forward = kind.forward

    def with_fp32_logits(*arguments, **options):
        out = forward(*arguments, **options)
        out.logits = out.logits.float()
        return out

    monkeypatch.setattr(kind, "forward", with_fp32_logits)
    engine = start_on_cpu(tiny, dtype="bfloat16", model_impl="transformers")
    assert engine.get_weights_by_name(name) == tiny.model.get_parameter(name).tolist()
    assert len(engine.generate(None, GREEDY, [1, 2])["output_ids"]) == 8
