"""Quantized checkpoints, held to transformers' forward pass over their dequantized weights."""

import copy
import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sidecar
from sidecar import training
from tests.internals import core_of
from tests.runner.rounding import round_rows
from tests.tiny import GREEDY, Tiny, random_prompt
from tests.weights.published import FORMATS, compressed, publish

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "initializer_range": 0.06}
OWN_SHAPES = {
    "qwen3-moe": {"moe_intermediate_size": 192, "num_experts": 3},
    "phi3": {"head_dim": 16, "num_attention_heads": 8},
    "deepseek3": {"head_dim": 8, "v_head_dim": 32, "kv_lora_rank": 160},
}
PROMPT = random_prompt(12)
ROUNDING_INPUTS = {"ct-fp8-dynamic": "fp8", "ct-w8a8": "int8"}
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def plain(tinies):
    return lambda family="llama-biased": tinies(family, **SHAPE | OWN_SHAPES.get(family, {}))


@pytest.fixture(scope="module")
def published(plain, tmp_path_factory):
    @functools.cache
    def get(name, family="llama-biased", left_out="nothing"):
        return publish(plain(family), tmp_path_factory.mktemp(name), name, left_out)

    return get


@pytest.fixture
def start(start):
    """A GPU then compiles each product for one size of tile."""
    return functools.partial(start, disable_cuda_graph=True)


def generate(engine, **more):
    return engine.generate(None, GREEDY, PROMPT, return_logprob=True, **more)


def bits_of(engine, name):
    """For each value of a weight, without its scales."""
    store = core_of(engine).call(lambda core: core.weights)
    return 8 * store.tensors[name].nbytes / torch.Size(store.shapes[name]).numel()


def changed(tiny, folder, config=None, tensors=None):
    shutil.copytree(tiny.path, folder, dirs_exist_ok=True)
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] |= config or {}
    (folder / "config.json").write_text(json.dumps(fields))
    for file in folder.glob("*.safetensors") if tensors else ():
        found = {key: tensors.get(key, torch.clone)(x) for key, x in load_file(file).items()}
        save_file({key: x for key, x in found.items() if x is not None}, file)
    return folder


def test_the_training_pass_refuses_to_follow_a_quantized_checkpoint(start_on_cpu, published):
    reply = generate(start_on_cpu(tiny := published("awq")))
    with pytest.raises(sidecar.ConfigError, match="quantized checkpoint"):
        training.logprobs(tiny.model, [reply])
    assert training.logprobs(tiny.model, [reply], precision={})[0].isfinite().all()


@pytest.mark.parametrize("name", [x for x in FORMATS if x not in (*ROUNDING_INPUTS, "mxfp4")])
def test_each_format_gives_its_dequantized_model(start, published, name):
    engine = start(tiny := published(name))
    tiny.assert_greedy(generate(engine))
    is_narrow = name in ("awq", "gptq", "gptq-act-order") or "4" in name
    assert bits_of(engine, f"{DOWN}.weight") == (4 if is_narrow else 8)
    held = torch.tensor(engine.get_weights_by_name(f"{DOWN}.weight", 5))
    torch.testing.assert_close(held, tiny.model.get_submodule(DOWN).weight.data[:5])


def test_mxfp4_experts(start, published):
    engine = start(tiny := published("mxfp4", "gpt-oss"))
    tiny.assert_greedy(generate(engine))
    assert bits_of(engine, "model.layers.0.mlp.experts.gate_up_proj") == 4
    assert engine.verify_weights(tiny.model) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_4_bits_in_half_precision_and_in_graphs(start_on_cpu, published, dtype):
    tiny, has_graphs = published("awq"), dtype == "bfloat16"
    engine = start_on_cpu(tiny, device="cuda", dtype=dtype, disable_cuda_graph=not has_graphs)
    assert tiny.gaps(generate(engine)).mean() < (0.03 if has_graphs else 0.005)


@pytest.mark.parametrize(("name", "form"), ROUNDING_INPUTS.items())
def test_inputs_are_quantized_by_token_where_the_config_says_so(
    start_on_cpu, published, name, form
):
    tiny = published(name)
    reply, rounding = generate(start_on_cpu(tiny)), Tiny(copy.deepcopy(tiny.model), None)
    for module in rounding.model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0], form))
    assert rounding.gaps(reply).mean() < 0.6 * tiny.gaps(reply).mean()


@pytest.mark.parametrize(
    ("name", "family", "packed"),
    [
        ("block-fp8", "deepseek3", "mlp.experts.down_proj"),
        ("block-fp8", "qwen3-moe", "mlp.experts.gate_up_proj"),
        ("gptq-act-order", "qwen3-moe", "mlp.experts.down_proj"),
        ("awq", "mixtral", "mlp.experts.gate_up_proj"),
        ("nf4", "phi3", "self_attn.qkv_proj.weight"),
    ],
)
def test_experts_and_fused_matrices_stay_packed(start_on_cpu, published, name, family, packed):
    engine = start_on_cpu(tiny := published(name, family))
    tiny.assert_greedy(generate(engine))
    assert bits_of(engine, f"model.layers.1.{packed}") <= 8


def test_modules_that_are_left_out_stay_unquantized(start_on_cpu, published, tmp_path):
    tiny = published("block-fp8", left_out=r"1\.mlp\.down|0\.self_attn\.k_proj")
    engine = start_on_cpu(tiny)
    tiny.assert_greedy(generate(engine))
    listed = changed(tiny, tmp_path, {"modules_to_not_convert": [DOWN, "re:.*0.self_attn.k_"]})
    for each in (engine, start_on_cpu(listed, load_format="dummy")):
        names = DOWN, "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"
        assert [bits_of(each, f"{name}.weight") for name in names] == [32, 32, 8]


@pytest.mark.parametrize("name", ["gptq-act-order", "nf4"])
def test_adapters_serve_on_top_or_are_merged_in(start_on_cpu, published, tmp_path, name):
    from tests.weights.adapters import adapted

    tiny = published(name)
    (policy := adapted(tiny)).model.save_pretrained(tmp_path)
    engine = start_on_cpu(tiny, lora_paths={"a": str(tmp_path)})
    policy.assert_greedy(generate(engine, lora_path="a"))
    tiny.assert_greedy(generate(engine))
    with pytest.warns(match="is dequantized"):
        policy.assert_greedy(generate(start_on_cpu(tmp_path)))


def test_a_model_on_transformers_layers_is_dequantized(start_on_cpu, published):
    tiny = published("awq", "stablelm")
    with pytest.warns(match="is dequantized"):
        tiny.assert_greedy(generate(start_on_cpu(tiny)))


def test_a_trainer_updates_block_fp8_as_if_it_were_published(start, published, plain, tmp_path):
    trainer = plain("mixtral").trained().model
    trainer.load_state_dict(
        sent := {name: x.bfloat16() for name, x in trainer.state_dict().items()}
    )
    trainer.save_pretrained(tmp_path / "trained")
    expected = publish(Tiny(None, tmp_path / "trained"), tmp_path / "published", "block-fp8")
    engine = start(published("block-fp8", "mixtral"), enable_memory_saver=True)
    assert engine.verify_weights(trainer)
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor(sent)
    assert engine.verify_weights(trainer) == []
    for name, weight in expected.model.state_dict().items():
        held = torch.tensor(engine.get_weights_by_name(name, len(weight)))
        assert ((held - weight).abs() > 1e-6).float().mean() < 0.01  # ties may fall either way
    assert expected.gaps(generate(engine)).mean() < 0.02


def test_4_bits_take_only_checkpoints_of_their_format(start_on_cpu, published, plain, tmp_path):
    engine = start_on_cpu(tiny := published("awq"), enable_memory_saver=True)
    for update in (
        lambda: engine.update_weights_from_model(plain().model),
        lambda: engine.update_weights_from_tensor(plain().model.named_parameters()),
        lambda: engine.update_weights_from_disk(str(plain().path)),
        lambda: engine.update_weights_from_disk(str(published("nf4").path)),
    ):
        with pytest.raises(sidecar.WeightUpdateError, match="LoRA adapter on top.*unchanged"):
            update()
    tiny.assert_greedy(generate(engine))
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    plain().trained().model.save_pretrained(tmp_path / "trained")
    other = publish(Tiny(None, tmp_path / "trained"), tmp_path / "published", "awq")
    engine.update_weights_from_disk(str(other.path))
    other.assert_greedy(generate(engine))


@pytest.mark.parametrize("name", ["gptq-act-order", "gptq-8", "nf4", "mxfp4"])
def test_random_weights(start_on_cpu, published, name):
    family, weight = (
        ("gpt-oss", "model.layers.0.mlp.experts.down_proj")
        if name == "mxfp4"
        else ("llama-biased", f"{DOWN}.weight")
    )
    engine = start_on_cpu(published(name, family), load_format="dummy")
    assert torch.tensor(engine.get_weights_by_name(weight)).std() == pytest.approx(0.02, rel=0.2)


def test_ranks_split_packed_weights(start_on_cpu, published):
    tiny = published("block-fp8", "qwen3-moe")  # a rank's 96 inputs end within a block
    engine = start_on_cpu(tiny, tp_size=2)
    tiny.assert_greedy(generate(engine))
    engine.update_weights_from_model((trained := tiny.trained()).model)
    assert engine.verify_weights(trained.model) == []
    assert trained.gaps(reply := generate(engine)).mean() < 0.5 * tiny.gaps(reply).mean()
    with pytest.raises(sidecar.ConfigError, match="tp_size must be 1.*desc_act"):
        start_on_cpu(published("gptq-act-order"), tp_size=2)
    with pytest.raises(sidecar.ConfigError, match="tp_size leaves each rank 48 inputs"):
        start_on_cpu(tiny, tp_size=4)


def test_modelopts_own_file(start_on_cpu, published, plain, tmp_path):
    changed(tiny := published("modelopt"), tmp_path)
    shutil.copy(plain().path / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    tiny.assert_greedy(generate(start_on_cpu(tmp_path)))


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {
            "load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True,
            "bnb_4bit_quant_storage": "bfloat16",
        },
        {"load_in_8bit": True},
    ],
)  # fmt: skip
def test_what_bitsandbytes_itself_saves(start_on_cpu, plain, tmp_path, settings):
    bnb = pytest.importorskip("bitsandbytes")
    config, expected = transformers.BitsAndBytesConfig(**settings), copy.deepcopy(plain().model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        plain().path, quantization_config=config, device_map={"": "cpu"}
    )
    model.save_pretrained(tmp_path)
    for name, weight in model.named_parameters():
        if isinstance(weight, bnb.nn.Params4bit):
            values = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
            expected.get_parameter(name).data = values
        elif isinstance(weight, bnb.nn.Int8Params):
            values = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
            expected.get_parameter(name).data = values
    Tiny(expected, None).assert_greedy(generate(start_on_cpu(tmp_path, skip_tokenizer_init=True)))


@pytest.mark.parametrize("name", [x for x in FORMATS if x.startswith("ct-") and "order" not in x])
def test_compressed_tensors_reads_our_files_alike(plain, name):
    library = pytest.importorskip("compressed_tensors")
    config, encode = FORMATS[name]
    tensors, meant = encode(plain().model.get_submodule(DOWN).weight.data)
    scheme = library.quantization.QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = library.compressors.BaseCompressor.get_value_from_registry(config["format"])
    torch.testing.assert_close(compressor.decompress(tensors, scheme)["weight"].float(), meant)


@pytest.mark.parametrize(("name", "family"), [("mxfp4", "gpt-oss"), ("block-fp8", "llama-biased")])
def test_transformers_reads_our_files_alike(published, name, family):
    tiny = published(name, family)
    kind = transformers.Mxfp4Config if name == "mxfp4" else transformers.FineGrainedFP8Config
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.path, quantization_config=kind(dequantize=True), dtype=torch.float32
    )
    torch.testing.assert_close(model.float().state_dict(), tiny.model.state_dict())


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", {"group_size": 64}, "scales have shape"),
        ("awq", {"group_size": 16}, "group_size=16"),
        ("gptq", {"bits": 3}, "bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic="),
        ("gptq-act-order", {"desc_act": False}, "g_idx does not fit.*desc_act"),
        ("block-fp8", {"weight_block_size": [128]}, "weight_block_size="),
        ("modelopt", {"quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
        ("ct-int4", {"format": "nvfp4-pack-quantized"}, "format='nvfp4"),
        ("ct-int4", {"transform_config": {"config_groups": 1}}, "transform_config="),
        ("ct-int4", compressed("pack", num_bits=2), "group_0.weights.num_bits=2"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, "lacks.*bitsandbytes__fp4"),
    ],
)
def test_a_variant_is_refused_by_its_field(start_on_cpu, published, tmp_path, name, config, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(changed(published(name), tmp_path, config), skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("name", "tensors", "cause"),
    [
        ("awq", {f"{DOWN}.qzeros": lambda _: None}, "down_proj.weight.*lacks 'qzeros'"),
        ("awq", {f"{DOWN}.scales": lambda x: x * torch.nan}, "NaN.*down_proj"),
        ("block-fp8", {f"{DOWN}.weight_scale_inv": lambda _: None}, "down_proj.*float8"),
        (
            "gptq-act-order",
            {"model.layers.0.mlp.up_proj.g_idx": lambda x: x.flip(0)},
            "same inputs",
        ),
    ],
)
def test_a_damaged_weight_is_named(start_on_cpu, published, tmp_path, name, tensors, cause):
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(changed(published(name), tmp_path, tensors=tensors), skip_tokenizer_init=True)


def test_an_argument_must_agree_with_the_checkpoint(start_on_cpu, published):
    with pytest.raises(sidecar.ConfigError, match="quantized by awq; leave quantization out"):
        start_on_cpu(published("awq"), quantization="fp8")
    asked, stated = (
        start_on_cpu(published("ct-fp8-channel"), quantization="fp8"),
        start_on_cpu(published("ct-fp8-dynamic")),
    )
    assert (
        len({str(generate(x)["meta_info"]["output_token_logprobs"]) for x in (asked, stated)}) == 1
    )
