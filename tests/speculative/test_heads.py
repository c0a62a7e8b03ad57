"""Each kind of draft head, held to a forward pass on transformers' layers."""

import functools
import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sidecar
from sidecar.kernels.matrix import Matrix
from sidecar.kernels.ops import torch_ops
from sidecar.kernels.reference.attention import attend_alone
from sidecar.models.drafts.mtp import new_head_config
from sidecar.models.forward_batch import ForwardBatch
from sidecar.models.rope import rope_tables
from tests.internals import head_of
from tests.models.architectures import make_small
from tests.speculative.drafters import ALWAYS, recorded_drafts, total
from tests.speculative.heads import MTP_FAMILIES, Eagle3, Mtp, with_tensors
from tests.tiny import GREEDY, Tiny, make_tiny, random_prompt, save_byte_tokenizer, saved
from tests.weights.published import FORMATS

NEXTN, EAGLE, EAGLE3 = (ALWAYS | {"speculative_algorithm": x} for x in ("NEXTN", "EAGLE", "EAGLE3"))
PATH, DUMMY = "speculative_draft_model_path", {"speculative_draft_load_format": "dummy"}
LAYER_IDS, TOKENS, PAGE = "eagle_aux_hidden_state_layer_ids", random_prompt(21), 32
SPECULATORS = {"speculators_model_type": "eagle3", "norm_before_residual": True}
EAGLE3_HEADS = {
    "authors": {"taps": (2, 4, 5)},
    "specforge": {"taps": (1, 3, 7), "eagle_config": {LAYER_IDS: [0, 2, 6]}, "num_outputs": None},
    "speculators": SPECULATORS | {"taps": (0, 3), LAYER_IDS: [0, 3], "has_embedding": True},
    "more-norms": SPECULATORS | {
        "taps": (2, 4, 5), "norm_before_fc": True, "norm_output": True, "model_type": "qwen3",
    },
    "window": {
        "taps": (2, 4, 5), "partial_rotary_factor": 0.5, "sliding_window": 9,
        "layer_types": ["sliding_attention"],
    },
    "narrow": {
        "taps": (2, 4, 5), "hidden": 32, "target_hidden_size": 64, "has_embedding": True,
        "num_outputs": 264, "fc_norm": True,
    },
}  # fmt: skip


@pytest.fixture(scope="module")
def with_mtp(tinies, tmp_path_factory):
    """A checkpoint that has an MTP layer, and that layer."""

    @functools.cache
    def get(family):
        folder = tmp_path_factory.mktemp("mtp")
        if family == "qwen3-next":  # as the published ones, with experts in every layer
            save_byte_tokenizer((tiny := make_tiny(folder / "t", family, mlp_only_layers=[])).path)
        else:
            tiny = tinies(family)
        head = Mtp(family, folder / "layer")
        return with_tensors(tiny, head.published(tiny.model), folder / "model"), head

    return get


@pytest.fixture
def deep(tinies):
    return tinies("llama", num_hidden_layers=8)


def one_sequence(model, like, length):
    """On the second page, since the first slots are those of padding."""
    positions = torch.arange(length, dtype=torch.int32, device=like.device)

    def attend(q, cache):
        return attend_alone(q, cache._replace(kv=cache.kv[:, 1:]))

    caches = model.spec.blank_caches(like, 2, PAGE)
    return ForwardBatch.of_one_sequence(positions, positions + PAGE, caches, attend)


def draft_logits(model, target, like, chain):
    ids = torch.tensor([*TOKENS, *chain], device=like.device)
    known = len(TOKENS) - 1
    batch = one_sequence(target, like, known)
    states, logits = model.read_target(target.forward, target.embed(ids[:known]), batch)[1], []
    for length in range(known, known + len(chain)):
        embedded = model.embed(ids[1 : length + 1], states)
        after = model.forward(embedded, one_sequence(model, like, length))[-1:]
        logits.append(model.logits(after)[0])
        states = torch.cat([states, after])
    return torch.stack(logits)


@torch.no_grad()
def assert_computes(engine, tiny, reference):
    head = head_of(engine)
    chain, expected = reference.draft(tiny.model, TOKENS, 3)
    logits = draft_logits(head.model, head.target.model, head.store.slab, chain)
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-4, rtol=0)


@torch.no_grad()
def assert_drafts_as(engine, tiny, reference):
    """The second call finds its prompt cached, and the states with it."""
    drafts = recorded_drafts(engine)
    for prompt in (random_prompt(37), random_prompt(37) + random_prompt(9, 1)):
        tiny.assert_greedy(engine.generate(None, GREEDY, prompt, return_logprob=True))
    checked = [each for each in drafts if each[2] and each[1] <= len(each[0].tokens)]
    assert len(checked) > 4
    for request, first, draft in checked[::2]:
        assert draft == reference.draft(tiny.model, request.tokens[:first], len(draft))[0]


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_a_models_own_mtp_layer_is_its_head(start, with_mtp, family):
    tiny, head = with_mtp(family)
    engine = start(tiny, **NEXTN)
    assert_computes(engine, tiny, head)
    assert_drafts_as(engine, tiny, head)


@pytest.mark.parametrize("name", EAGLE3_HEADS)
def test_an_eagle3_head_loads_as_it_is_published(start, deep, tmp_path, name):
    head = Eagle3(deep.model, **EAGLE3_HEADS[name])
    engine = start(deep, **EAGLE3, **{PATH: head.save(tmp_path)})
    assert_computes(engine, deep, head)
    assert_drafts_as(engine, deep, head)


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_samples_are_those_without_drafts_to_the_bit(start, with_mtp, tinies, tmp_path, kind):
    if kind == "mtp":
        tiny, arguments = with_mtp("qwen3.5")[0], NEXTN
    else:
        head = Eagle3((tiny := tinies("llama")).model, (0, 1), **{LAYER_IDS: [0, 1]})
        arguments = EAGLE3 | {PATH: head.save(tmp_path)}
    # So hot that the noise, which the head shares, often decides.
    params = {
        "n": 2,
        "max_new_tokens": 16,
        "temperature": 3,
        "sampling_seed": 1,
        "ignore_eos": True,
    }
    drafted, plain = (
        start(tiny, enable_deterministic_inference=True, **each).generate(
            None, params, random_prompt(5), return_logprob=True
        )
        for each in (arguments, {})
    )
    assert total(drafted, "spec_num_correct_drafts") > 0
    for ours, theirs in zip(drafted, plain, strict=True):
        key = "output_token_logprobs"
        assert ours["meta_info"][key] == theirs["meta_info"][key]


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_eagle3_reads_the_stream_of_any_family(start_on_cpu, tinies, tmp_path, family):
    tiny = tinies(family)
    head = Eagle3(tiny.model, (0, 1), **{LAYER_IDS: [0, 1]})
    assert_computes(start_on_cpu(tiny, **EAGLE3, **{PATH: head.save(tmp_path)}), tiny, head)


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_a_heads_gradients_are_the_references(start_on_cpu, with_mtp, deep, tmp_path, kind):
    if kind == "mtp":
        (tiny, reference), arguments = with_mtp("qwen3.5"), NEXTN
        pairs = {"mtp.fc": reference.fc, "mtp.pre_fc_norm_hidden": reference.hnorm}
    else:
        tiny, reference = deep, Eagle3(deep.model, (2, 4, 5))
        arguments = EAGLE3 | {PATH: reference.save(tmp_path)}
        pairs = {"model.fc": reference.fc, "lm_head": reference.lm_head}
    head = head_of(start_on_cpu(tiny, **arguments))
    spec, target, like = head.spec, head.target.model, head.store.slab
    weights = {name: x.clone().requires_grad_() for name, x in head.store.tensors.items()}
    matrices = {name: Matrix(weights[f"{name}.weight"]) for name in head.store.matrices()}
    ropes = rope_tables(spec.text_config, spec.rope_dims, PAGE, like)
    model = type(head.model)(spec, weights, matrices, torch_ops(), ropes, target)
    chain, expected = reference.draft(tiny.model, TOKENS, 2)
    ours = draft_logits(model, target, like, chain)
    for name, module in pairs.items():
        gradients = [
            torch.autograd.grad(logits.logsumexp(1).sum(), weight, retain_graph=True)[0]
            for logits, weight in [(ours, weights[f"{name}.weight"]), (expected, module.weight)]
        ]
        torch.testing.assert_close(*gradients, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek3", "gemma4", "falcon-h1", "gpt2"])
def test_a_model_without_an_mtp_layer_gets_a_new_head(start, tinies, family):
    engine = start(tiny := tinies(family), **EAGLE)
    assert head_of(engine).spec.hf_config.architectures == ["SidecarDraftHead"]
    tiny.assert_served_by(engine)


def test_a_new_heads_config_reads_back(start_on_cpu, tinies, tmp_path):
    tiny = tinies("deepseek3")
    config = new_head_config(head_of(start_on_cpu(tiny, **EAGLE)).target.model.spec)
    shape = {key: x for key, x in config.items() if key not in ("model_type", "architectures")}
    reference = Mtp("qwen3", tmp_path, **shape)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(reference.published(tinies("qwen3").model), tmp_path / "model.safetensors")
    assert_computes(start_on_cpu(tiny, **EAGLE, **{PATH: str(tmp_path)}), tiny, reference)


def test_the_mtp_layer_comes_from_a_modules_checkpoint(start_on_cpu, with_mtp, tinies, tmp_path):
    tiny, head = with_mtp("qwen3.5")
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=tiny.model.config.to_dict(), tie_word_embeddings=True,
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    )  # fmt: skip
    whole = saved(transformers.AutoModelForImageTextToText.from_config(config), tmp_path / "saved")
    published = with_tensors(whole, head.published(tiny.model), tmp_path / "published").path
    module = transformers.AutoModelForCausalLM.from_pretrained(published)
    for model in (module, published):
        engine = start_on_cpu(model, skip_tokenizer_init=True, **EAGLE)
        assert_computes(engine, Tiny(module, None), head)

    shutil.rmtree(published)
    with pytest.warns(UserWarning, match="cannot look for an MTP layer"):
        engine = start_on_cpu(module, skip_tokenizer_init=True, **EAGLE)
    assert head_of(engine).spec.hf_config.architectures == ["SidecarDraftHead"]


def test_the_mtp_layer_may_come_from_other_files(start_on_cpu, with_mtp, tinies, tmp_path):
    """The published model, of which only one shard is read, or the layer saved alone."""
    (published, head), bare = with_mtp("deepseek3"), tinies("deepseek3")
    shutil.copytree(published.path, tmp_path / "shard", ignore=lambda *_: ["model-1.safetensors"])
    (tmp_path / "alone").mkdir()
    shutil.copy(head.folder / "config.json", tmp_path / "alone")
    save_file(head.published(bare.model, number=0), tmp_path / "alone" / "model.safetensors")
    for folder in ("shard", "alone"):
        assert_computes(start_on_cpu(bare, **NEXTN, **{PATH: str(tmp_path / folder)}), bare, head)


@pytest.mark.parametrize("form", ["block-fp8", "awq"])
def test_a_quantized_mtp_layer_is_dequantized(start_on_cpu, with_mtp, tinies, tmp_path, form):
    head, tiny = with_mtp("glm4-moe")[1], tinies("glm4-moe")
    (config, encode), stored, meant = FORMATS[form], {}, {}
    for name, x in head.published(tiny.model).items():
        if name.endswith("_proj.weight") and "eh_proj" not in name:
            pieces, meant[name] = encode(x)
            stored |= {name.removesuffix("weight") + k: v.contiguous() for k, v in pieces.items()}
        else:
            stored[name] = meant[name] = x
    file = with_tensors(tiny, stored, tmp_path).path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    store = head_of(start_on_cpu(tmp_path, **NEXTN)).store
    held = {name: ours for name in meant if (ours := store.names.resolve(name))}
    assert sorted(held.values()) == sorted(store.names.parts)
    for name, ours in held.items():
        torch.testing.assert_close(store.tensors[ours], meant[name].float())


@pytest.mark.parametrize("family", ["qwen3.5-moe", "deepseek3"])
def test_updates_bring_the_mtp_layer_or_leave_it(start_on_cpu, with_mtp, tmp_path, family):
    tiny, head = with_mtp(family)
    other, trained = Mtp(family, tmp_path, seed=2), tiny.trained()
    engine, headless = start_on_cpu(tiny, **EAGLE), start_on_cpu(tiny)
    engine.update_weights_from_model(trained.model)
    assert_computes(engine, trained, head)

    for each in (engine, headless):  # a bucket may have nothing but the layer
        each.update_weights_from_tensor(tiny.model.state_dict())
        each.update_weights_from_tensor(iter(other.published(tiny.model).items()))
        tiny.assert_served_by(each)
    with engine.handover(trained.model):
        pass
    assert_computes(engine, trained, other)

    engine.update_weights_from_disk(str(tiny.path))
    assert_computes(engine, tiny, head)
    engine.update_draft_weights(other.published(tiny.model))
    assert_computes(engine, tiny, other)
    of_the_model = {k: v for k, v in tiny.model.state_dict().items() if "0.input_layernorm" in k}
    with pytest.raises(sidecar.WeightUpdateError, match="unknown tensor 'model.layers.0"):
        engine.update_draft_weights(of_the_model)


def test_a_head_is_copied_to_the_host_only_when_that_is_needed(start, with_mtp, tmp_path):
    tiny, head = with_mtp("qwen3.5")
    engine, other = start(tiny, **NEXTN), Mtp("qwen3.5", tmp_path / "other", seed=2)
    backup = head_of(engine).backup
    backup.save = save = mock.Mock(wraps=backup.save)
    for bucket in other.published(tiny.model).items():
        engine.update_weights_from_tensor([bucket])
    assert save.call_count == 0
    for _ in range(2):
        with engine.handover(tiny.model):
            saved = engine.save_draft_head(tmp_path / "saved")
    assert save.call_count == 1
    assert torch.equal(load_file(f"{saved}/model.safetensors")["mtp.fc.weight"], other.fc.weight)
    assert_computes(engine, tiny, other)

    engine.update_draft_weights(head.published(tiny.model))
    engine.save_draft_head(saved)
    assert torch.equal(load_file(f"{saved}/model.safetensors")["mtp.fc.weight"], head.fc.weight)


def test_a_trainers_mtp_layer_stays_out_of_a_new_head(start_on_cpu, with_mtp, tinies):
    tiny, head = tinies("qwen3.5"), with_mtp("qwen3.5")[1]
    engine = start_on_cpu(tiny, **EAGLE)
    # As bytes, since the padding between weights may hold a NaN, which equals nothing.
    before = head_of(engine).store.slab.view(torch.uint8).clone()
    engine.update_weights_from_tensor(tiny.model.state_dict() | head.published(tiny.model))
    assert torch.equal(head_of(engine).store.slab.view(torch.uint8), before)


def test_a_client_sends_an_eagle3_head_with_its_vocabulary(serve_on_threads, deep, tmp_path):
    head, other = (Eagle3(deep.model, (2, 4, 5), seed=seed) for seed in (1, 2))
    client = serve_on_threads(deep, **EAGLE3, **DUMMY, **{PATH: head.save(tmp_path)})
    deep.assert_served_by(client)
    client.update_draft_weights(other)
    for offsets in (other.d2t + 200, other.d2t - 200, -torch.arange(96)):
        with pytest.raises(sidecar.WeightUpdateError, match="d2t must lead to different ids"):
            client.update_draft_weights(head.state_dict() | {"d2t": offsets})
    assert_computes(client, deep, other)


def test_what_does_not_fit_is_refused_by_name(start_on_cpu, tinies, with_mtp, deep, tmp_path):
    head = Eagle3(deep.model, (2, 4, 5))

    def eagle3(**changes):
        file = tmp_path / str(len([*tmp_path.iterdir()])) / "config.json"
        head.save(file.parent)
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return EAGLE3 | {PATH: str(file.parent)}

    published = with_mtp("qwen3.5")[0].path
    tensors = load_file(published / "mtp.safetensors")
    del tensors["mtp.norm.weight"]
    lacking = with_tensors(tinies("qwen3.5"), tensors, tmp_path / "lacking")
    narrow = make_small("opt", tmp_path / "opt", word_embed_proj_dim=32)
    for tiny, arguments, cause in [
        (deep, NEXTN, "knows the MTP layers of .* not of llama"),
        (tinies("deepseek3"), NEXTN, "the model's files have none"),
        (deep, NEXTN | {PATH: str(deep.path)}, "has none"),
        (lacking, NEXTN, "no MTP head: .*mtp.norm.weight"),
        (tinies("glm4-moe"), NEXTN | {PATH: str(published)}, "no MTP head"),
        (narrow, EAGLE | {"skip_tokenizer_init": True}, "embeddings of the hidden size, not of 32"),
        (deep, eagle3() | EAGLE, 'pass speculative_algorithm="EAGLE3"'),
        (tinies("llama"), eagle3(), r"layers \[-1, 1, 2\].*" + LAYER_IDS),
        (tinies("gpt2"), eagle3(), "EAGLE3 needs our own layers"),
        (deep, eagle3(vocab_size=300), "vocab_size is 300"),
        (deep, eagle3(target_hidden_size=32), "hidden_size is 32"),
        (deep, eagle3(draft_vocab_size=90), "no EAGLE-3 head: .*has shape"),
        (deep, eagle3(num_hidden_layers=2), "has 2 layers"),
        (deep, eagle3(norm_before_residual="false"), "norm_before_residual"),
        (deep, eagle3(speculators_model_type="dflash"), "not 'dflash'"),
    ]:
        with pytest.raises(sidecar.ConfigError, match=cause):
            start_on_cpu(tiny, **arguments)


@pytest.mark.parametrize("kind", ["qwen3.5", "deepseek3", "authors", "narrow"])
def test_a_published_head_trains_if_dense_and_loads_as_saved(start, with_mtp, deep, tmp_path, kind):
    if kind in EAGLE3_HEADS:
        tiny, arguments = deep, EAGLE3
        engine = start(
            deep, **EAGLE3, **{PATH: Eagle3(deep.model, **EAGLE3_HEADS[kind]).save(tmp_path)}
        )
    else:
        engine = start(tiny := with_mtp(kind)[0], **(arguments := NEXTN))

    def saved_by(engine):
        return load_file(f"{engine.save_draft_head(tmp_path / 'saved')}/model.safetensors")

    before = saved_by(engine)
    engine.generate(None, GREEDY | {"max_new_tokens": 12}, TOKENS)
    if kind == "deepseek3":
        with pytest.raises(sidecar.RequestError, match="dense MLP"):
            engine.train_draft_head(100)
    else:
        engine.train_draft_head(100)
    after = saved_by(engine)
    is_same = all(torch.equal(after[name], before[name]) for name in before if "_proj" in name)
    assert is_same == (kind == "deepseek3")
    loaded = saved_by(start(tiny, **arguments, **{PATH: tmp_path / "saved"}))
    torch.testing.assert_close(loaded, after, rtol=0, atol=0)
