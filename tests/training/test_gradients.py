"""The training pass against transformers' own, and its autograd."""

import copy

import peft
import pytest
import torch
import transformers

import sidecar
from sidecar import training
from sidecar.protocol.replies import output_logprobs
from sidecar.training import forward
from sidecar.training.checkpointing import Checkpointing
from tests.tiny import (
    FAMILIES,
    GREEDY,
    WIDE_LAYERS,
    Tiny,
    random_prompt,
    with_adapted_experts,
    with_adapter,
)
from tests.training.answers import (
    ONE_LAYER,
    assert_same_gradients,
    assert_same_pass,
    gradients,
    one_layer,
    ours,
    rollouts,
    theirs,
)
from tests.weights.adapters import parts_of

OUR_FAMILIES = [*FAMILIES][: [*FAMILIES].index("gpt2")]
LORA = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}


@pytest.mark.parametrize("family", OUR_FAMILIES)
def test_values_and_gradients_are_those_of_transformers(tinies, family, device):
    assert_same_pass(copy.deepcopy(tinies(family).model).to(device), rollouts())


@pytest.mark.parametrize("family", ONE_LAYER)
def test_the_kernels_in_the_interpreter(tmp_path, family, interpreted):
    assert_same_pass(one_layer(tmp_path, family).model, rollouts()[1:5])


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_prompts_keys_get_their_gradient_in_pieces(
    tmp_path, family, device, request, monkeypatch
):
    if device == "cpu":
        request.getfixturevalue("interpreted")
    monkeypatch.setattr("sidecar.kernels.attention_plan._SHORTEST_PIECE", 1)
    assert_same_pass(one_layer(tmp_path, family).model.to(device), rollouts()[:7])


@pytest.mark.parametrize(
    "settings",
    [
        LORA,
        {"r": 4, "target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"r": 2, "target_modules": ["embed_tokens", "lm_head", "q_proj"], "use_rslora": True},
        {"r": 2, "target_modules": ["o_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"r": 2, "target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]},
    ],
)
def test_adapters(tiny, settings, device):
    model = with_adapter(tiny.model, peft.LoraConfig(**settings)).to(device)
    assert_same_pass(model, rollouts())
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(ours(model, rollouts()), theirs(model, rollouts()))


@pytest.mark.parametrize("family", ["gemma4", "lfm2", "granite4", "falcon-h1", "nemotron-h"])
def test_an_adapter_on_each_kind_of_block(start, tinies, family, device):
    """PEFT refuses Mamba's `out_proj`, which transformers' own kernels would bypass."""
    modules = tinies(family).model.model.layers.named_modules()
    linears = {name for name, each in modules if type(each) is torch.nn.Linear}
    config = peft.LoraConfig(r=4, target_modules=[x for x in linears if not x.endswith("out_proj")])
    model = with_adapter(tinies(family).model, config, step=0.05).to(device)
    assert_same_pass(model, rollouts())
    (engine := start(tinies(family))).update_weights_from_model(model)
    Tiny(model, None).assert_served_by(engine)
    engine = start(tinies(family), enable_lora=True)
    engine.load_lora_adapter_from_tensors("a", *parts_of(policy := Tiny(model, None)))
    reply = engine.generate(None, GREEDY, random_prompt(40), return_logprob=True, lora_path="a")
    policy.assert_greedy(reply)


def test_adapters_on_experts(tinies, device):
    assert_same_pass(with_adapted_experts(tinies("qwen3-moe")).to(device), rollouts())


def test_adapters_on_transposed_experts(start, tinies, device):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets)
    model = with_adapter(tinies("gpt-oss").model, config).to(device)
    assert_same_pass(model, rollouts())
    (engine := start(tinies("gpt-oss"))).update_weights_from_model(model)
    Tiny(model, None).assert_served_by(engine)


def test_the_row_of_the_pad_token_gets_no_gradient_from_the_input(tinies):
    replies = rollouts()
    model = tinies("llama", pad_token_id=replies[0]["prompt_ids"][3]).model
    assert_same_pass(copy.deepcopy(model), replies)


@pytest.mark.parametrize("plan", [Checkpointing(1), Checkpointing(2, offloads=True)])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen2-moe", "qwen3.5", "falcon-h1"])
def test_checkpointed_layers_and_blocks_of_logits(tinies, family, plan, device, monkeypatch):
    monkeypatch.setattr(forward, "choose_checkpointing", lambda *_: plan)
    monkeypatch.setattr(forward, "LOGITS_AT_ONCE", 264 * 10)
    assert_same_pass(copy.deepcopy(tinies(family).model).to(device), rollouts())


def test_replies_with_top_p_sets_are_scored_over_those(start, tiny, device, monkeypatch):
    monkeypatch.setattr(forward, "LOGITS_AT_ONCE", 264 * 5)
    plain = {"temperature": 0.7, "max_new_tokens": 7, "ignore_eos": True}
    sets = plain | {"top_p": 0.6, "custom_params": {"return_top_p_token_ids": True}}
    replies = start(tiny).generate(None, [sets, plain, sets], [[1, 2]] * 3, return_logprob=True)
    model, expected = copy.deepcopy(tiny.model).to(device), []
    for reply, top_p in zip(replies, (0.6, 1.0, 0.6), strict=True):
        logits = model(torch.tensor([[1, 2, *reply["output_ids"]]], device=device)).logits[0, 1:-1]
        rows = transformers.TopPLogitsWarper(top_p)(None, logits / 0.7).log_softmax(1)
        expected.append(rows[range(7), reply["output_ids"]])
    actual = training.logprobs(model, replies, 0.7)
    sampled = [torch.tensor(output_logprobs(each), device=device) for each in replies]
    torch.testing.assert_close(actual, sampled, atol=1e-4, rtol=0)
    assert_same_gradients(*(gradients(model, (x, x)) for x in (actual, expected)))
    for ids, cause in (([3] * 7, "not in its own top-p set"), ([3], "not those of its tokens")):
        with pytest.raises(sidecar.RequestError, match=cause):
            training.logprobs(model, [replies[0] | {"output_ids": ids}])


def saved_shapes(model, replies):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda x: x):
        training.logprobs(model, replies, 1.0)
    return shapes


def test_what_is_kept_for_the_backward_pass(tiny, monkeypatch):
    monkeypatch.setattr(forward, "LOGITS_AT_ONCE", 264 * 10)
    model, replies = copy.deepcopy(tiny.model), rollouts()
    shapes = saved_shapes(model, replies)
    assert {shape[0] for shape in shapes if shape[1:] == (264,)} <= {*range(11), 64}
    ids = [each["prompt_ids"] + each["output_ids"][:-1] for each in replies]
    prefixes = {tuple(row[: end + 1]) for row in ids for end in range(len(row))}
    assert {shape[0] for shape in shapes if shape[1:] == (96,)} - {64} == {len(prefixes)}
    model.gradient_checkpointing_enable()
    assert not [shape for shape in saved_shapes(model, replies) if shape[1:] == (96,)]


def test_hidden_states_feed_a_value_head(tiny):
    model, reply = copy.deepcopy(tiny.model), rollouts()[2]
    _, (hidden,) = training.logprobs(model, [reply], 1.0, return_hidden_states=True)
    ids = torch.tensor([reply["prompt_ids"] + reply["output_ids"][:-1]])
    expected = model.model(ids).last_hidden_state[0, -len(reply["output_ids"]) :]
    torch.testing.assert_close(hidden, expected, atol=1e-4, rtol=0)
    weight = model.model.layers[0].mlp.up_proj.weight
    grads = [torch.autograd.grad(each[:, 0].sum(), weight) for each in (hidden, expected)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_adapter", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3-moe", "qwen3.5"])
def test_in_bf16_gradients_are_as_near_to_fp32s_as_transformers(
    tinies, family, has_adapter, device
):
    sizes = WIDE_LAYERS | {"moe_intermediate_size": 256} if device == "cuda" else {}
    if family == "qwen3-moe":  # one route that rounding flips would outweigh all other errors
        sizes |= {"num_experts": 3, "num_experts_per_tok": 3}
    wide = tinies(family, **sizes).model
    batches = [rollouts(seed, scale=6 if device == "cuda" else 2) for seed in range(3)]
    # A large adapter makes wide layers chaotic: the rounding of a few scores then decides.
    adapter = peft.LoraConfig(**LORA), 0.025 if device == "cuda" else 0.1
    wide = with_adapter(wide, *adapter) if has_adapter else copy.deepcopy(wide)
    narrow = copy.deepcopy(wide.to(device))
    for target, source in zip(narrow.parameters(), wide.parameters(), strict=True):
        target.data = target.data.bfloat16()
        source.data = target.data.float()
    distances = {ours: 0, theirs: 0}
    for replies in batches:  # one batch's errors vary by a factor of two
        expected = gradients(wide, theirs(wide, replies))
        for score in distances:
            actual = gradients(narrow, score(narrow, replies))
            distances[score] += sum((actual[k] - x).square().sum() for k, x in expected.items())
    assert distances[ours] <= distances[theirs]
