"""`update_weights_from_model` and `verify_weights`, on modules as trainers wrap them."""

import copy

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import sidecar
from tests.small_steps import in_bf16
from tests.tiny import GREEDY, Tiny, with_adapter

PROJECTIONS = ["q_proj", "v_proj", "down_proj"]


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | options)


def holder(**children):
    return torch.nn.ModuleDict(children)


def with_value_head(model):
    model.v_head = torch.nn.Linear(64, 1)
    return model


def with_checkpointed_layers(model):
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    return model


def critic(model):
    return transformers.AutoModelForSequenceClassification.from_config(model.config)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        torch.compile,
        with_value_head,
        with_checkpointed_layers,
        lambda model: holder(pretrained_model=model, v_head=torch.nn.Linear(64, 1)),
        lambda model: holder(value_model=critic(model), policy=torch.compile(model)),
    ],
    ids=["bare", "compiled", "value-head", "checkpointed", "value-wrapper", "policy-and-critic"],
)
@pytest.mark.parametrize("family", ["llama", "qwen3-tied"])
def test_wrappers_are_seen_through(start_on_cpu, tinies, family, wrap):
    tiny = tinies(family)
    engine, trained = start_on_cpu(tiny), tiny.trained()
    wrapped = wrap(trained.model)
    assert engine.verify_weights(wrapped) == list(tiny.model.state_dict())
    assert engine.update_weights_from_model(wrapped)[0]
    assert engine.verify_weights(wrapped) == []
    trained.assert_served_by(engine)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 9}},
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    ],
    ids=["lora", "rslora", "dora", "lora-bias", "biases", "embedding-and-head", "modules-to-save"],
)
@pytest.mark.filterwarnings("ignore:Careful, disabling adapter layers")
def test_adapters_are_merged_exactly_and_into_our_copy_alone(start, tinies, device, options):
    tiny = tinies("llama-biased")
    engine, model = start(tiny), with_adapter(tiny.model, lora(**options)).to(device)
    before = copy.deepcopy(model.state_dict())
    engine.update_weights_from_model(torch.compile(model))
    assert engine.verify_weights(model) == [] != engine.verify_weights(tiny.model)
    Tiny(model, None).assert_served_by(engine)
    with model.disable_adapter():
        engine.update_weights_from_model(model)
        Tiny(model, None).assert_served_by(engine)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "gpt2",
            {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True},
        ),
        ("qwen3-moe", {"target_parameters": ["gate.weight", "gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_adapters_on_transposed_layers_and_on_experts(start_on_cpu, tinies, family, options):
    tiny = tinies(family)
    adapted = with_adapter(tiny.model, lora(**{"target_modules": ["q_proj"]} | options))
    engine = start_on_cpu(tiny)
    engine.update_weights_from_model(adapted)
    Tiny(adapted, tiny.path).assert_served_by(engine)


def test_several_adapters_and_merged_ones(cpu_engine, tiny):
    model = with_adapter(tiny.model, lora(), second=lora(target_modules=["q_proj", "up_proj"]))
    for change in [
        lambda: model.set_adapter("second"),
        lambda: model.base_model.set_adapter(["default", "second"]),
        model.merge_adapter,
    ]:
        change()
        cpu_engine.update_weights_from_model(model)
        Tiny(model, None).assert_served_by(cpu_engine)


def test_an_adapter_that_transformers_added(cpu_engine, tiny):
    model = copy.deepcopy(tiny.model)
    model.add_adapter(lora(init_lora_weights=False))
    cpu_engine.update_weights_from_model(model)
    Tiny(model, None).assert_served_by(cpu_engine)


def test_a_bf16_base_is_bit_identical_after_a_hundred_syncs(start_on_cpu, tiny):
    engine = start_on_cpu(tiny, dtype="bfloat16")
    model = with_adapter(in_bf16(copy.deepcopy(tiny.model)), lora())
    before = copy.deepcopy(model.state_dict())
    for _ in range(100):
        engine.update_weights_from_model(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert engine.verify_weights(model) == []


@pytest.mark.parametrize(
    "options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}]
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_on_a_tied_head_needs_an_untied_engine(start_on_cpu, tinies, options):
    tiny = tinies("qwen3-tied")
    engine, model = start_on_cpu(tiny), with_adapter(tiny.model, lora(**options))
    with pytest.raises(sidecar.WeightUpdateError, match="config ties.*unchanged"):
        engine.update_weights_from_model(model)
    assert "lm_head.weight" in engine.verify_weights(model)
    untied = {"tie_word_embeddings": False}
    engine = start_on_cpu(tiny, load_format="dummy", json_model_override_args=untied)
    engine.update_weights_from_model(model)
    Tiny(model, None).assert_served_by(engine)


def changed(change):
    def make(model):
        change(model)
        return model

    return make


def adapted(config):
    return lambda model: with_adapter(model, config)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (adapted(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])), "IA3"),
        (adapted(peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")), "PROMPT"),
        (adapted(lora(lora_bias=True)), "no bias to take it"),
        (adapted(lora(use_dora=True, target_modules=["embed_tokens"])), "DoraEmbeddingVariant"),
        (adapted(lora(trainable_token_indices=[3])), "TrainableTokensWrapper"),
        (adapted(lora(layer_replication=[(0, 1), (0, 1)])), "layer_replication"),
        (lambda model: holder(policy=model, reference=copy.deepcopy(model)), "policy., reference."),
        (lambda model: model.model, "lacks 1 tensors: lm_head.weight"),
        (lambda model: model.state_dict(), "expected a torch.nn.Module"),
        (changed(lambda model: model.model.layers.pop(1)), "lacks 9 tensors"),
        (changed(lambda model: model.resize_token_embeddings(272, mean_resizing=False)), "272"),
        (changed(lambda model: model.model.add_module("gate", torch.nn.PReLU())), "model.gate"),
        (changed(lambda model: model.lm_head.weight.data[5].fill_(torch.inf)), "infinity.*lm_head"),
        (changed(lambda model: setattr(model.config, "is_causal", False)), "is_causal"),
        (changed(lambda model: model.config.rope_parameters.update(rope_theta=5)), "rope_param"),
        (lambda model: model.to(torch.bfloat16), "rotary_emb.inv_freq.*dtype=torch.bfloat16"),
        (lambda model: model.half().float(), "rotary_emb.inv_freq"),
        (changed(lambda model: model.model.rotary_emb.inv_freq.mul_(0.5)), "rotary_emb.inv_freq"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_what_would_not_be_exact_is_refused_before_any_write(cpu_engine, tiny, make, cause):
    with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
        cpu_engine.update_weights_from_model(make(tiny.trained().model))
    assert cpu_engine.verify_weights(tiny.model) == []


def test_verify_sees_one_step_in_the_engines_precision_and_nothing_less(start, tiny):
    engine, model = (
        start(tiny, trainer_dtype="bfloat16"),
        in_bf16(copy.deepcopy(tiny.model)).float(),
    )
    model.lm_head.weight.data[3, 3] *= 1 + 2**-12
    model.model.norm.weight.data[3] *= 1 + 2**-7
    assert engine.verify_weights(model) == ["model.norm.weight"]


@pytest.mark.parametrize("family", ["gemma3", "phi3", "gpt-neox"])
def test_each_kind_of_rope_is_held_to_its_config(start_on_cpu, tinies, family):
    engine, trained = start_on_cpu(tinies(family)), tinies(family).trained()
    trained.logits([1] * (600 if family == "phi3" else 9))  # its rope changes past 512 tokens
    engine.update_weights_from_model(trained.model)
    with pytest.raises(sidecar.WeightUpdateError, match="inv_freq"):
        engine.update_weights_from_model(trained.model.bfloat16())


def test_a_trainer_whose_attention_has_no_soft_cap_needs_such_an_engine(start_on_cpu, tinies):
    tiny = tinies("gemma2")
    trained = tiny.trained()
    trained.model.config._attn_implementation = "sdpa"
    with pytest.raises(sidecar.WeightUpdateError, match="sdpa.*attn_logit_softcapping.*unchanged"):
        start_on_cpu(tiny).update_weights_from_model(trained.model)
    engine = start_on_cpu(tiny, json_model_override_args={"attn_logit_softcapping": None})
    engine.update_weights_from_model(trained.model)
    for layer in trained.model.model.layers:  # newer versions raise, where older ones left it out
        layer.self_attn.attn_logit_softcapping = None
    trained.assert_served_by(engine)


def test_an_adapter_is_never_both_sent_and_loaded(start_on_cpu, tiny):
    engine, model = start_on_cpu(tiny, enable_lora=True), with_adapter(tiny.model, lora())
    adapter = ("policy", peft.get_peft_model_state_dict(model), lora().to_dict())
    engine.load_lora_adapter_from_tensors(*adapter)
    with pytest.raises(sidecar.WeightUpdateError, match="under the loaded 'policy'.*unchanged"):
        engine.update_weights_from_model(model)

    engine.unload_lora_adapter("policy")
    with engine.handover(model):
        pass
    with pytest.raises(sidecar.WeightUpdateError, match="on top of it.*unchanged"):
        engine.load_lora_adapter_from_tensors(*adapter)
    Tiny(model, None).assert_served_by(engine)

    with model.disable_adapter():
        engine.update_weights_from_model(model)
    engine.load_lora_adapter_from_tensors(*adapter)
    reply = engine.generate(None, GREEDY, [1, 2, 3], lora_path="policy", return_logprob=True)
    Tiny(model, None).assert_greedy(reply)
    model.merge_adapter()
    with pytest.raises(sidecar.WeightUpdateError, match="under the loaded"):
        engine.update_weights_from_model(model)
