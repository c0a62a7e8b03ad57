"""Syncing from real bitsandbytes models, held to their own forward pass."""

import peft
import pytest
import torch
import transformers

import sidecar
from tests.server.threaded import ThreadedServer
from tests.tiny import GREEDY, Tiny, random_prompt, with_adapter

bnb = pytest.importorskip("bitsandbytes")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}
AS_FLOATS = NESTED | {"bnb_4bit_quant_storage": "bfloat16"}
INT8 = {"load_in_8bit": True}


def load(tiny, settings, device="cpu"):
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.path, quantization_config=config, device_map={"": device}
    )
    for module in model.modules():  # else some CPUs round to bf16 when they are not training
        module.support_avx512bf16_for_cpu = False
    return model


def lora(**options):
    return peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], **options)


def bits_of(model):
    return {
        name: tensor.flatten().view(torch.uint8).clone()
        for name, tensor in model.state_dict().items()
    }


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (NF4, {}),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, {"lora_bias": True}),
        (NESTED, {"use_dora": True}),
        (AS_FLOATS, {"modules_to_save": ["lm_head"]}),
    ],
    ids=["nf4", "fp4-lora-bias", "nested-dora", "stored-as-floats"],
)
def test_4bit_layers_are_dequantized_and_merged(start, tinies, device, settings, options):
    tiny = tinies("llama-biased")
    engine, model = start(tiny), with_adapter(load(tiny, settings, device), lora(**options))
    before = bits_of(model)
    with engine.handover(model):
        pass
    assert engine.verify_weights(model) == [] != engine.verify_weights(tiny.model)
    Tiny(model, None).assert_served_by(engine)
    with model.disable_adapter():
        engine.update_weights_from_model(model)
        Tiny(model, None).assert_served_by(engine)
    torch.testing.assert_close(bits_of(model), before, rtol=0, atol=0)


def test_8bit_layers_before_and_after_their_first_forward_pass(start, tiny, device):
    engine, model = start(tiny), with_adapter(load(tiny, INT8, device), lora())
    before = bits_of(model)
    engine.update_weights_from_model(model)
    reply = engine.generate(None, GREEDY, random_prompt(40), return_logprob=True)
    # Only while training on a CPU does bitsandbytes leave the activations unquantized.
    Tiny(model.train(), None).assert_logprobs(reply, tolerance=1e-4 if device == "cpu" else 0.5)
    assert engine.verify_weights(model) == []
    torch.testing.assert_close(bits_of(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [NF4, AS_FLOATS], ids=["nf4", "nested"])
def test_a_layer_that_cpu_inference_has_reordered(cpu_engine, tiny, settings):
    model = load(tiny, settings)
    weight = model.model.layers[0].mlp.up_proj.weight
    expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    weight.data, state = bnb.functional._convert_weight_packed_for_cpu(
        weight.data, weight.quant_state
    )
    scales = state.absmax
    cpu_engine.update_weights_from_model(model)
    synced = torch.tensor(cpu_engine.get_weights_by_name("model.layers.0.mlp.up_proj.weight"))
    torch.testing.assert_close(synced, expected, rtol=2**-8, atol=0)  # its scales are now bf16
    assert state.packing_format_for_cpu and state.absmax is scales


def test_a_client_sends_dequantized_weights(tiny):
    model = with_adapter(load(tiny, AS_FLOATS), lora())
    with ThreadedServer(tiny.path, device="cpu", max_total_tokens=4096) as client:
        assert client.verify_weights(model) != []
        client.update_weights_from_model(model)
        assert client.verify_weights(model) == []
        Tiny(model, None).assert_served_by(client)


@pytest.mark.parametrize("settings", [NF4, AS_FLOATS, INT8], ids=["nf4", "as-floats", "int8"])
def test_packed_tensors_are_refused_with_a_hint(cpu_engine, tiny, settings):
    with pytest.raises(sidecar.WeightUpdateError, match="use update_weights_from_model.*unchanged"):
        cpu_engine.update_weights_from_tensor(load(tiny, settings).state_dict())


class Packed(torch.Tensor):
    """As torchao's tensors are: floats on the outside."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        return cls._make_wrapper_subclass(cls, arguments[0].shape)


def with_torchao_weight(model):
    weight = Packed._make_wrapper_subclass(Packed, (64, 64))
    model.model.layers[0].self_attn.q_proj = layer = torch.nn.Linear(64, 64, bias=False)
    layer._parameters["weight"] = weight


def with_gptq_layer(model):
    model.model.layers[0].mlp.up_proj = layer = type("QuantLinear", (torch.nn.Module,), {})()
    layer.register_buffer("qweight", torch.zeros(8, 96, dtype=torch.int32))


def with_4bit_embedding(model):
    model.model.embed_tokens = bnb.nn.Embedding4bit(264, 64).to("cpu")


def with_unquantized_layer(model):
    model.model.layers[0].mlp.up_proj = bnb.nn.Linear4bit(64, 96, bias=False)


def with_flat_shard(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data[:100]


def with_other_method(model):
    model.config.quantization_config = {"quant_method": "bitnet"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_torchao_weight, "q_proj is a Linear whose weight is a Packed"),
        (with_gptq_layer, "up_proj is a QuantLinear"),
        (with_4bit_embedding, "embed_tokens is a Embedding4bit"),
        (with_unquantized_layer, "up_proj.*no quantized data"),
        (with_flat_shard, "up_proj.*a shard"),
        (with_other_method, "quantized by bitnet"),
    ],
)
@pytest.mark.parametrize("has_adapter", [False, True])
def test_other_quantized_modules_are_refused(cpu_engine, tiny, change, cause, has_adapter):
    change(model := load(tiny, NF4))
    if has_adapter:
        model.is_loaded_in_4bit = False  # so that PEFT takes any linear layer
        model = peft.get_peft_model(model, lora())
    with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
        cpu_engine.update_weights_from_model(model)


def test_fsdp2_is_refused(cpu_engine, tiny):
    from torch.distributed.fsdp import fully_shard

    model = load(tiny, NF4 | {"bnb_4bit_quant_storage": "float32"})
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(sidecar.WeightUpdateError, match="q_proj.*FSDP2.*unchanged"):
            cpu_engine.update_weights_from_model(model)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory|rollout_func)")
def test_grpo_trains_a_4bit_model_on_policy(tiny, tmp_path):
    from sidecar.integrations.trl import use_sidecar
    from tests.integrations.watched import Watch, make_tokenizer, make_trainer

    tokenizer, extras = make_tokenizer(tmp_path / "tokenizer"), {"peft_config": lora()}
    trainer = make_trainer("grpo", load(tiny, NESTED), tokenizer, tmp_path, extras=extras)
    before = bits_of(trainer.model)
    with use_sidecar(trainer, max_total_tokens=4096, verify_every=1) as engine:
        watched = Watch(trainer, engine)
        trainer.train()
    assert watched.steps == watched.sync_steps == [0, 1, 2]
    for name, bits in bits_of(trainer.model).items():
        assert torch.equal(bits, before[name]) == ("lora_" not in name)
    assert trainer.model.config.quantization_config.load_in_4bit
