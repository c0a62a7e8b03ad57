"""Rewards, embeddings, label probabilities and logprobs, against transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSequenceClassification

import sidecar
from sidecar.models.encoder import ENCODER_FAMILIES
from tests.internals import core_of
from tests.tiny import (
    BOS,
    EOS,
    VOCAB,
    Tiny,
    assert_idle,
    random_prompt,
    save_byte_tokenizer,
    state_of,
)

SHARED = random_prompt(50)
SEQUENCES = [[7], SHARED, SHARED, SHARED + random_prompt(9, 1), SHARED + random_prompt(70, 2)]


def approx(tensor):
    return pytest.approx(tensor.flatten().tolist(), abs=1e-4)


@torch.no_grad()
def forward(model, ids, **inputs):
    return model(torch.tensor([ids]), **inputs)


def classifier(tinies, family="llama", **overrides):
    return tinies(family, auto_class=AutoModelForSequenceClassification, **overrides)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3-tied"])
@pytest.mark.parametrize("chunk", [23, 1024])
def test_rewards_before_and_after_a_handover(start, tinies, family, chunk):
    tiny = classifier(tinies, family, num_labels=1)
    engine = start(tiny, chunked_prefill_size=chunk, enable_memory_saver=True)
    for trainer in (tiny, tiny.trained()):
        expected = torch.cat([forward(trainer.model, ids).logits for ids in SEQUENCES])
        assert engine.reward(input_ids=SEQUENCES) == approx(expected)
        assert [engine.reward(input_ids=SEQUENCES[-1])] == approx(expected[-1])
        with engine.handover(tiny.trained().model):
            pass
    hits = [each["meta_info"]["cached_tokens"] for each in engine.encode(input_ids=SEQUENCES)]
    assert hits == [0, 0, 50, 48, 48]
    assert_idle(engine)


def test_a_head_with_several_labels(start_on_cpu, tinies):
    tiny = classifier(tinies, num_labels=3)
    engine = start_on_cpu(tiny)
    logits = forward(tiny.model, engine.get_tokenizer().encode("good day")).logits[0]
    assert [engine.reward("good day", label=each) for each in (0, "LABEL_1", 2)] == approx(logits)
    assert engine.encode("good day")["embedding"] == approx(logits)
    assert engine.score("good", [" day"], apply_softmax=True).scores == [approx(logits.softmax(0))]
    for label in (None, 3, "good"):
        with pytest.raises(sidecar.RequestError, match="label"):
            engine.reward("good day", label=label)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_reward_is_read_at_the_token_that_transformers_reads(start_on_cpu, tinies, family):
    tiny = classifier(tinies, family, num_labels=1, pad_token_id=EOS)
    engine = start_on_cpu(tiny)
    texts = ["good</s>", "bad</s>", "a</s>b", "a</s>b</s></s>"]
    rows = engine.get_tokenizer()(texts)["input_ids"]
    expected = torch.cat([forward(tiny.model, ids).logits for ids in rows])
    assert engine.reward(texts) == approx(expected)
    assert engine.reward(input_ids=rows) == approx(expected)
    (padless := tiny.trained().model).config.pad_token_id = None
    with pytest.raises(sidecar.WeightUpdateError, match="pad_token_id=None"):
        engine.update_weights_from_model(padless)


def test_the_scores_of_a_call_are_never_from_two_versions(start_on_cpu, tinies):
    tiny = classifier(tinies, num_labels=1)
    engine = start_on_cpu(tiny, max_running_requests=1, chunked_prefill_size=16)
    rows = [random_prompt(100, seed) for seed in range(60)]
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(engine.reward, input_ids=rows)
        while not 0 < state_of(engine)["num_waiting_reqs"] < len(rows) - 2:
            assert not call.done()
        engine.pause_generation("retract")
        engine.update_weights_from_model(tiny.trained().model)
        engine.continue_generation()
        with pytest.raises(sidecar.EngineStateError, match="weight versions.*call again"):
            call.result()


@pytest.mark.parametrize(("pad", "ids"), [(258, [258, 5]), (258, [5, EOS, EOS])])
def test_padded_ids_are_refused(start_on_cpu, tinies, pad, ids):
    overrides = {"pad_token_id": pad}
    engine = start_on_cpu(classifier(tinies, num_labels=1), json_model_override_args=overrides)
    with pytest.raises(sidecar.RequestError, match="is padded with"):
        engine.reward(input_ids=[[5, 6], ids])


def test_an_update_for_other_labels_or_another_task_is_refused(start_on_cpu, tinies, tiny):
    judge = classifier(tinies, num_labels=3)
    engine, swapped = start_on_cpu(judge), judge.trained().model
    swapped.config.id2label = {0: "LABEL_1", 1: "LABEL_0", 2: "LABEL_2"}
    with pytest.raises(sidecar.WeightUpdateError, match="id2label"):
        engine.update_weights_from_model(swapped)
    with pytest.raises(sidecar.WeightUpdateError, match="is for.*classify"):
        start_on_cpu(tiny, is_embedding=True).update_weights_from_disk(judge.path)


def test_a_conversation_gets_exactly_one_bos(start_on_cpu, tinies, tmp_path):
    tiny = classifier(tinies, num_labels=1)
    save_byte_tokenizer(tmp_path, adds_bos=True)
    template = "{{ bos_token }}{% for m in messages %}{{ m.role + m.content }}</s>{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    engine = start_on_cpu(tiny, tokenizer_path=tmp_path)
    chat = [{"role": "user", "content": "{{ 1 + 1 }}"}, {"role": "assistant", "content": "2"}]
    ids = engine.get_tokenizer().apply_chat_template(chat)["input_ids"]
    assert ids.count(BOS) == 1
    expected = forward(tiny.model, ids).logits
    assert [engine.reward(chat)] == engine.reward(conversations=[chat]) == approx(expected)
    with pytest.raises(sidecar.RequestError, match="two BOS"):
        engine.reward(engine.get_tokenizer().decode(ids))
    with pytest.raises(sidecar.RequestError, match="cannot apply the chat template"):
        engine.reward(conversations=[{"role": "user"}])


def test_a_decoder_embeds_its_last_token(start, tinies):
    for tiny, arguments in [
        (tinies("qwen3", auto_class=AutoModel), {}),
        (tinies("qwen3"), {"is_embedding": True}),
    ]:
        engine = start(tiny, **arguments)
        for trainer in (tiny, tiny.trained()):
            engine.update_weights_from_model(trainer.model)
            for ids, reply in zip(SEQUENCES, engine.encode(input_ids=SEQUENCES), strict=True):
                last = forward(trainer.model.base_model, ids).last_hidden_state[0, -1]
                assert reply["embedding"] == approx(last / last.norm())


@pytest.mark.parametrize("normalizes", [True, False])
def test_every_pooling_that_sentence_transformers_saves(start, tinies, tmp_path, normalizes):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    body = modules.Transformer(str(tinies("qwen3", auto_class=AutoModel).path))
    body.tokenizer.pad_token = "</s>"
    pooling = modules.Pooling(48, modules.Pooling.POOLING_MODES)
    stack = [body, pooling, modules.Normalize()][: 2 + normalizes]
    model = library.SentenceTransformer(modules=stack, device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    texts = ["a", "a shared start, and then one end" * 2, "a shared start, and then another"]
    replies = start(tmp_path, chunked_prefill_size=20).encode(texts)
    for text, reply in zip(texts, replies, strict=True):
        assert reply["embedding"] == approx(model.encode(text))


@pytest.mark.parametrize("template", [None, "{{ m.content }}", "{{ m.content[0].text }}"])
def test_the_length_width_and_chat_template_that_sentence_transformers_saves(
    start_on_cpu, tinies, tmp_path, template
):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    source = shutil.copytree(tinies("qwen3", auto_class=AutoModel).path, tmp_path / "source")
    if template:
        (source / "chat_template.jinja").write_text(
            "{% for m in messages %}<s>{{ m.role }}" + template + "</s>{% endfor %}"
        )
    body = modules.Transformer(str(source), max_seq_length=24)
    body.tokenizer.pad_token = "</s>"
    stack = [body, modules.Pooling(48), modules.Normalize()]
    saved = str(tmp_path / "saved")
    library.SentenceTransformer(modules=stack, truncate_dim=10).save(saved, create_model_card=False)
    file = tmp_path / "saved" / "sentence_bert_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_lower_case": True}))
    model = library.SentenceTransformer(saved, device="cpu")
    engine = start_on_cpu(saved, allow_auto_truncate=True)
    for texts in (["A short Text", "ΟΣ <S>b"], [("ask", "tell")]):
        replies = engine.encode(texts)
        assert [each["embedding"] for each in replies] == [*map(approx, model.encode(texts))]
    if template:
        with pytest.raises(sidecar.RequestError, match="chat template.*is 24"):
            engine.encode("long " * 6)
    else:
        with pytest.warns(UserWarning, match="first 24"):
            assert engine.encode("long " * 6)["embedding"] == approx(model.encode("long " * 6))


def make_encoder(path, family, auto_class):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB, hidden_size=32, intermediate_size=48, num_hidden_layers=2,
        num_attention_heads=2, max_position_embeddings=128, initializer_range=0.2, pad_token_id=1,
        bos_token_id=BOS, eos_token_id=EOS, cls_token_id=BOS, sep_token_id=EOS, hidden_dim=48,
        local_attention=16,
    )  # fmt: skip
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval()
    model.save_pretrained(path)
    return Tiny(model, path)


@pytest.mark.parametrize("family", ENCODER_FAMILIES)
@pytest.mark.parametrize("auto_class", [AutoModelForSequenceClassification, AutoModel])
def test_encoders_up_to_their_last_position_and_after_a_handover(
    start, tmp_path, family, auto_class
):
    tiny = make_encoder(tmp_path, family, auto_class)
    rng_state = torch.get_rng_state()
    engine = start(tiny, skip_tokenizer_init=True, chunked_prefill_size=200)
    assert torch.equal(torch.get_rng_state(), rng_state)
    limit = engine.get_server_info()["context_length"]
    sequences = [*SEQUENCES, [5] * limit]
    for trainer in (tiny, tiny.trained()):
        for ids, reply in zip(sequences, engine.encode(input_ids=sequences), strict=True):
            output = forward(trainer.model, ids)
            expected = (
                output.last_hidden_state.mean(1) if auto_class is AutoModel else output.logits
            )
            assert reply["embedding"] == approx(expected)
        with engine.handover(tiny.trained().model):
            pass
    with pytest.raises(sidecar.RequestError, match=f"{limit + 1} tokens"):
        engine.encode(input_ids=[5] * (limit + 1))
    assert_idle(engine)


@pytest.mark.parametrize("item_first", [False, True])
def test_label_probabilities(engine, tiny, item_first):
    query, items, labels = "Is this long enough to share? ", ["yes", "no, no"], [9, 200, 3]
    encode = engine.get_tokenizer().encode
    sequences = [encode(item + query if item_first else query + item) for item in items]
    logits = torch.stack([tiny.logits(ids)[-1] for ids in sequences])
    result = engine.score(query, items, labels, item_first=item_first)
    assert result.scores == [
        pytest.approx(row, rel=1e-3) for row in logits.softmax(1)[:, labels].tolist()
    ]
    assert result.prompt_tokens == sum(map(len, sequences))
    result = engine.score(encode(query), [*map(encode, items)], labels, True, item_first)
    assert result.scores == [approx(row) for row in logits[:, labels].softmax(1)]


@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_logprobs_align_with_a_rollout(start, tiny, temperature):
    engine = start(tiny, chunked_prefill_size=40)
    params = [{"temperature": temperature, "max_new_tokens": n, "n": 2} for n in (30, 0, 1, 9, 20)]
    replies = engine.generate(None, params, SEQUENCES, return_logprob=True)
    sequences = [reply["prompt_ids"] + reply["output_ids"] for reply in replies]
    starts = [len(reply["prompt_ids"]) for reply in replies]
    for reply, logprobs in zip(
        replies, engine.logprobs(sequences, starts, temperature), strict=True
    ):
        table = tiny.output_logprobs(reply, temperature or 1)
        assert logprobs == approx(table[range(len(table)), reply["output_ids"]])
    whole = tiny.logits(SHARED).log_softmax(1)[range(49), SHARED[1:]]
    assert engine.logprobs(torch.tensor(SHARED)) == approx(whole)


def test_bad_calls_name_their_cause(start_on_cpu, cpu_engine, tinies):
    judge = start_on_cpu(classifier(tinies, num_labels=1), context_length=20)
    for call, cause in [
        (lambda: judge.generate("a"), "generate needs a language model.*a classifier"),
        (lambda: judge.logprobs([1, 2]), "needs a language model"),
        (lambda: judge.reward(), "pass one of texts"),
        (lambda: judge.reward("a", input_ids=[1]), "pass one of texts"),
        (lambda: judge.reward([]), "non-empty list"),
        (lambda: judge.reward([1, 2]), "Token ids go in input_ids"),
        (lambda: judge.reward(["a", ""]), r"prompt 1: texts has no tokens"),
        (lambda: judge.reward("a" * 21), "21 tokens"),
        (lambda: judge.reward(conversations=["a"]), "role and content"),
        (lambda: judge.reward(input_ids=[VOCAB]), "outside the model's vocabulary"),
        (lambda: judge.score("a", "b", apply_softmax=True), "always give 1"),
        (lambda: judge.score("a", "b", [1]), "its own labels"),
        (lambda: cpu_engine.reward("a"), "needs a classifier"),
        (lambda: cpu_engine.encode("a"), "is_embedding=True"),
        (lambda: cpu_engine.score("a", [[1]], [1]), "both be text"),
        (lambda: cpu_engine.score("a", "b", []), "is empty"),
        (lambda: cpu_engine.score("a", "b"), "label_token_ids must be a list"),
        (lambda: cpu_engine.logprobs([1, 2], 0), "start must be from 1 to 2"),
        (lambda: cpu_engine.logprobs([[1, 2]], [1, 1]), "2 entries for 1"),
        (lambda: cpu_engine.logprobs([1, 2], 1, -1), "temperature"),
        (lambda: cpu_engine.logprobs([1] * 513), "513 tokens"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            call()
    assert isinstance(judge.reward("a" * 20), float)


def test_scores_that_are_not_finite_raise(start_on_cpu, tinies):
    engine = start_on_cpu(classifier(tinies, num_labels=1))
    with core_of(engine).borrow() as core:  # an update would refuse this
        core.weights.tensors["model.embed_tokens.weight"][9] = torch.nan
    with pytest.raises(sidecar.RequestError, match="NaN"):
        engine.reward(input_ids=[[1], [9]])
    assert isinstance(engine.reward(input_ids=[1]), float)


@pytest.mark.parametrize(
    ("kinds", "files", "cause"),
    [
        (["Transformer", "Pooling", "Dense"], {}, "lists Transformer, Pooling, Dense"),
        (["Transformer", "Pooling"], {}, "lacks Pooling/config.json"),
        (["Transformer", "Pooling"], {"Pooling/config.json": {"pooling_mode": "new"}}, "'new'"),
        (
            ["Transformer", "Pooling"],
            {
                "config_sentence_transformers.json": {
                    "default_prompt_name": "q",
                    "prompts": {"q": "Q"},
                }
            },
            "the prompt 'q'",
        ),
        (
            ["Transformer", "Pooling"],
            {"Pooling/config.json": {}, "sentence_bert_config.json": {"max_seq_length": "9"}},
            "max_seq_length",
        ),
        (["Transformer", "Pooling", "own.Normalize"], {}, "lists Transformer, Pooling, own.N"),
        *(
            (
                ["Transformer", "Pooling", "Normalize"],
                {"Pooling/config.json": {}, file: fields},
                key,
            )
            for file, key, value in [
                ("sentence_bert_config.json", "do_lower_case", "false"),
                ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 4}}),
                ("sentence_bert_config.json", "transformer_task", "fill-mask"),
                ("sentence_bert_config.json", "module_output_name", "sentence_embedding"),
                ("sentence_bert_config.json", "query_length", 4),
                ("sentence_roberta_config.json", "tokenizer_args", {"model_max_length": 4}),
                (
                    "sentence_bert_config.json",
                    "modality_config",
                    {"text": {"method": "forward", "method_output_name": ["hidden_states", 1]}},
                ),
                ("Pooling/config.json", "pooling_mode_cls_token", "false"),
                ("Pooling/config.json", "pooling_mode_new", True),
                ("Normalize/config.json", "module_input_name", "token_embeddings"),
                ("config_sentence_transformers.json", "truncate_dim", "8"),
                ("tokenizer_config.json", "model_max_length", "8"),
            ]
            for fields in [{key: value}]
        ),
    ],
)
def test_declarations_that_would_be_computed_wrongly(
    start_on_cpu, tiny, tmp_path, kinds, files, cause
):
    shutil.copytree(tiny.path, tmp_path, dirs_exist_ok=True)
    modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for kind in kinds[1:]:
        (tmp_path / kind).mkdir()
        package = "" if "." in kind else "sentence_transformers.models."
        modules.append({"type": package + kind, "path": kind})
    for name, content in (files | {"modules.json": modules}).items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(sidecar.ConfigError, match=cause):
        start_on_cpu(tmp_path)
