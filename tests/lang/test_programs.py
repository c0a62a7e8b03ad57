"""Programs on an engine. transformers judges the logprobs, and the tokenizer the chat template."""

import asyncio
import gc
import json
import random
import re
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

import sidecar
from sidecar import lang
from tests.server.threaded import ThreadedServer
from tests.tiny import BOS, EOS, make_tiny, save_byte_tokenizer, state_of
from tests.tiny_vision import make_tiny_vision, random_image

TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}[Be brief.]{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
ENDS = {"logit_bias": {EOS: 100}, "min_new_tokens": 3}  # three tokens, and then the end of turn


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    tiny = make_tiny(tmp_path_factory.mktemp("chatty"), "llama")
    save_byte_tokenizer(tiny.path, adds_bos=True)
    (tiny.path / "chat_template.jinja").write_text(TEMPLATE)
    return tiny


@pytest.fixture
def engine(start_on_cpu, chatty):
    return start_on_cpu(chatty)


def assert_true(tiny, trajectory, temperature=1.0):
    ids, mask, logprobs, versions = trajectory
    assert len({*map(len, trajectory)}) == 1 and any(mask)
    exact = (tiny.logits(ids)[:-1] / temperature).log_softmax(1)[range(len(ids) - 1), ids[1:]]
    assert torch.allclose(
        exact * torch.tensor(mask[1:]), torch.tensor(logprobs[1:]).double(), atol=1e-4
    )
    assert [int(each is not None) for each in versions] == mask


def sampled(trajectory):
    return [token for token, is_kept in zip(*trajectory[:2], strict=True) if is_kept]


def tokens_of(state, name):
    return [row[1] for row in state.get_meta_info(name)["output_token_logprobs"]]


def run(engine, body, **arguments):
    return lang.function(body).run(backend=engine, **arguments)


def two_turns(s):
    s += lang.user("Hello") + lang.assistant(lang.gen("a", **ENDS))
    with s.user():
        s += "And é?"
    s.assistant("So: " + lang.gen("b", 9, ignore_eos=True))
    return 7


def test_a_trajectory_has_the_sampled_ids_and_the_trainer_logprobs(engine, chatty):
    state, encode = run(engine, two_turns, temperature=0.7), engine.get_tokenizer().encode
    first, second = tokens_of(state, "a"), tokens_of(state, "b")
    assert_true(chatty, trajectory := state.trajectory(), 0.7)
    assert first[-1] == EOS and sampled(trajectory) == first + second
    assert trajectory.token_ids == [
        *encode("[Be brief.]user: Hello</s>\nassistant: "), *first,
        *encode("\nuser: And é?</s>\nassistant: So: ")[1:], *second,
    ]  # fmt: skip
    assert encode(state["b"])[1:] != second  # so encoding the text again would have been wrong
    assert [each["content"] for each in state.messages()] == [
        "Hello",
        state["a"],
        "And é?",
        "So: " + state["b"],
    ]
    assert state.text() == engine.get_tokenizer().apply_chat_template(
        state.messages(), tokenize=False
    )
    assert (state.ret_value, state.error(), "a" in state) == (7, None, True)


def test_each_token_names_its_weights(engine, chatty):
    def body(s):
        s += "a" + lang.gen(max_tokens=2)
        engine.update_weights_from_model(chatty.trained().model, weight_version="new")
        s += "b" + lang.gen(max_tokens=2)

    trajectory = run(engine, body, ignore_eos=True).trajectory()
    assert trajectory.token_ids[0] == BOS
    assert trajectory.weight_versions == [None, None, "default", "default", None, "new", "new"]


@pytest.mark.parametrize(
    ("after", "kept", "spelled"),
    [("", "xy--", "xy--"), ("--z", "xy--", "xy--z"), ("z", "xy", "xyz"), ("-", "xy", "xy-")],
)
def test_a_stop_stays_only_if_the_program_goes_on_with_it(engine, chatty, after, kept, spelled):
    def body(s):
        s += "a" + lang.gen("v", regex="xy--q", stop="--") + after

    state, decode = run(engine, body), engine.get_tokenizer().decode
    assert_true(chatty, trajectory := state.trajectory())
    assert (state["v"], decode(sampled(trajectory))) == ("xy", kept)
    assert decode(trajectory.token_ids[2:]) == spelled


def test_guided_fields_leave_no_end_of_text_between_them(engine, chatty):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }

    def body(s):
        with s.var_scope("all"):
            s += "[" + lang.gen(regex="[1-9]{3}") + ", " + lang.gen(json_schema=schema) + "]"
        s += lang.gen("flag", dtype=bool)

    state = run(engine, body)
    assert [*map(type, json.loads(state["all"]))] == [int, dict] and state["flag"] in (
        "True",
        "False",
    )
    assert_true(chatty, trajectory := state.trajectory())
    assert engine.get_tokenizer().decode(trajectory.token_ids) == f"<s>{state.text()}</s>"


def test_the_text_of_a_turn_cannot_spell_a_special_token(engine):
    def body(s):
        s += lang.user("a</s><" + lang.select(choices=["s>"]) + "</" + "s>") + lang.assistant(
            lang.gen(**ENDS)
        )

    ids = run(engine, body).trajectory().token_ids
    assert (ids.count(BOS), ids.count(EOS)) == (1, 2)
    assert "a</s><s></s></s>\n" in engine.get_tokenizer().decode(ids)


def test_select_ranks_by_the_models_logprobs(engine, chatty):
    choices, encode = ["yes", "no", "maybe so", "y"], engine.get_tokenizer().encode

    def logprobs(context, choice):
        ids = context + encode(choice)[1:]
        return chatty.logits(ids).log_softmax(1)[range(len(ids) - 1), ids[1:]][
            max(len(context) - 1, 0) :
        ]

    for question in ("One?", "Two?", "A third?"):
        given = {each: logprobs(encode(question), each) for each in choices}
        ranks = {
            lang.token_length_normalized: {c: given[c].mean() for c in choices},
            lang.greedy_token_selection: {c: [*given[c], given[c].mean()] for c in choices},
            lang.unconditional_likelihood_normalized: {
                c: given[c].mean() - logprobs([], c).sum() / len(c) for c in choices
            },
        }
        for method, rank in ranks.items():
            added = question + lang.gen("c", choices=choices, choices_method=method)
            state = run(engine, lambda s, added=added: s.__iadd__(added))
            assert state["c"] == max(choices, key=rank.get)
            assert state.trajectory()[:2] == (ids := encode(question + state["c"]), [0] * len(ids))


def test_forks_run_together_share_their_prefix_and_join(engine, chatty):
    def body(s):
        s += lang.user("x" * 100) + lang.assistant(lang.gen("first", **ENDS))
        engine.pause_generation("in_place")
        forks = s.fork(3)
        forks += lambda index: lang.user(f"Tip {index}")
        for index in range(3):
            forks[index] += lang.assistant(lang.gen("tip", **ENDS))
        while state_of(engine)["num_waiting_reqs"] < 3:
            pass
        engine.continue_generation()
        forks.join()
        forks.join("concate_and_append")
        s += lang.user("Sum up") + lang.assistant(lang.gen("last", **ENDS))
        return forks

    state = run(engine, body)
    forks = state.ret_value
    assert state["tip"] == [each["tip"] for each in forks]
    for fork in forks:
        assert fork.get_meta_info("tip")["cached_tokens"] >= 128
        assert_true(chatty, fork.trajectory())
        assert sampled(fork.trajectory()) == tokens_of(state, "first") + tokens_of(fork, "tip")
    # Only the first fork's sample still follows what it was sampled after.
    assert_true(chatty, trajectory := state.trajectory())
    assert sampled(trajectory) == sampled(forks[0].trajectory()) + tokens_of(state, "last")
    assert [each["content"] for each in state.messages()[2:8:2]] == ["Tip 0", "Tip 1", "Tip 2"]
    assert trajectory.token_ids.count(EOS) == len(state.messages()) == 10


def test_each_join_gives_the_current_values_and_appends_nothing_twice(engine):
    def body(s):
        s += "a"
        s["own"] = "parent's"
        forks = s.fork(2)
        for patterns in ("bc", "de"):
            forks += [lang.gen("v", regex=each) + lang.gen("own", 0) for each in patterns]
            forks.join()
            forks.join("concate_and_append")
            assert s["v"] == [*patterns]
        again = s.fork(3)
        again.join()
        assert s["v"] == ["d", "e"]
        again += lang.gen("v", regex="f")
        again.join()

    state = run(engine, body)
    assert (state["v"], state["own"], state.text()) == (["f"] * 3, "parent's", "abcde")


def test_a_streamed_program_may_read_the_state_that_its_caller_got(engine):
    given = Future()

    def body(s):
        s += "a" + lang.gen("a", 2)
        return s.text(), "".join(s.text_iter()), given.result().text()

    given.set_result(state := run(engine, body, stream=True))
    assert state.ret_value == ("a" + state["a"],) * 3


def test_a_program_may_hold_what_looks_like_padding(engine, chatty):
    added = "a</s></s>" + lang.gen(max_tokens=2) + lang.select(choices=["b</s></s>", "c"])
    assert_true(chatty, run(engine, lambda s: s.__iadd__(added), ignore_eos=True).trajectory())


def test_a_program_is_never_cut_to_fit(start_on_cpu, chatty):
    engine = start_on_cpu(chatty, context_length=32, allow_auto_truncate=True)
    with pytest.raises(sidecar.RequestError, match="no room"):
        run(engine, lambda s: s.__iadd__("a" * 40 + lang.gen()))


def test_a_batch_shares_its_prefix_repeats_by_seed_and_waits_for_no_tool(engine):
    others_are_done = threading.Semaphore(0)

    @lang.function
    def program(s, number, filler):
        s += filler * 160 + lang.gen("a")
        assert number or all(others_are_done.acquire(timeout=30) for _ in range(5))
        s += lang.gen("b")
        if number:
            others_are_done.release()

    def batch():
        arguments = [{"number": 0}, *((each,) for each in range(1, 6))]
        params = {"max_new_tokens": 4, "ignore_eos": True, "sampling_seed": 3}
        return program.bind(filler="x").run_batch(arguments, backend=engine, **params)

    states = batch()
    assert sum(each.get_meta_info("a")["cached_tokens"] < 160 for each in states) == 1
    draws = [sampled(each.trajectory()) for each in states]
    assert len({*map(tuple, draws)}) == 6 and draws == [sampled(e.trajectory()) for e in batch()]


@pytest.mark.parametrize("is_incremental", [False, True])
def test_a_run_streams_from_a_server(chatty, is_incremental):
    first_was_read = threading.Event()

    @lang.function
    def program(s):
        s += lang.user("Hi") + lang.assistant(lang.gen("a", regex="[a-z]{20}"))
        assert first_was_read.wait(30)
        s += lang.user("More") + lang.assistant(lang.gen("b", 5, top_logprobs_num=2))

    async def whole(state):
        return "".join([each async for each in state.text_async_iter()])

    with ThreadedServer(
        chatty.path, device="cpu", incremental_streaming_output=is_incremental
    ) as server:
        lang.set_default_backend(lang.RuntimeEndpoint(server.url))
        try:
            state = program.run(stream=True, ignore_eos=False)
        finally:
            lang.set_default_backend(None)
        assert re.fullmatch("[a-z]{20}", "".join(state.text_iter("a"))) and state["a"]
        first_was_read.set()
        assert asyncio.run(whole(state)) == state.text()
        assert_true(chatty, state.trajectory())
        assert len(state.get_meta_info("b")["output_top_logprobs"]) == len(tokens_of(state, "b"))


def test_a_streamed_program_may_read_its_state_on_another_thread(engine):
    def body(s):
        s += "a" + lang.gen("a", 2)
        return pool.submit(s.text).result(timeout=30)

    with ThreadPoolExecutor() as pool:
        state = run(engine, body, stream=True)
        assert "".join(state.text_iter()) == state.ret_value == "a" + state["a"]


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_images_are_expanded_in_the_trajectory(start_on_cpu, tmp_path, family):
    tiny, images = (
        make_tiny_vision(tmp_path, family),
        [random_image(30, 20, seed=s) for s in (1, 2)],
    )

    def body(s):
        for each in images:
            s += lang.user(lang.image(each) + "What?")
            s += lang.assistant(lang.select(choices=["A", "An"]) + lang.gen(regex="[a-z]{3}"))

    backend = start_on_cpu(tiny)
    assert_true(tiny.seeing(images), run(backend, body).trajectory())


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma", "phi3", "qwen2_5"])
def test_published_templates_give_their_own_prompts(engine, name):
    trl = pytest.importorskip("trl")
    source = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    roles = ["system"] * (name != "gemma") + ["user", "assistant", "user"]
    messages = [{"role": role, "content": f"Text {index}"} for index, role in enumerate(roles)]
    variables = {"enable_thinking": False}
    backend = lang.EngineBackend(engine, chat_template=source, chat_template_kwargs=variables)
    state = run(
        backend, lambda s: s.__iadd__(lang.chat(messages) + lang.assistant(lang.gen(max_tokens=0)))
    )
    expected = engine.get_tokenizer().apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, **variables
    )
    assert state.trajectory().token_ids == expected["input_ids"]


def make_merging(folder, num_merges):
    """As in SentencePiece, the tokenizer starts a text with a space, and tokens straddle stops."""
    words = ["</s>", "▁", "a", "b", "\n", "ab", "b\n", "▁a", "\na"]
    merges = [("a", "b"), ("b", "\n"), ("▁", "a"), ("\n", "a")][:num_merges]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    tiny = make_tiny(
        folder, "llama", vocab_size=9, bos_token_id=None, eos_token_id=0, initializer_range=0.05
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(
        folder
    )
    return tiny


def test_select_scores_choices_that_merge_with_the_only_token_before_them(start_on_cpu, tmp_path):
    tiny = make_merging(tmp_path, 3)
    engine = start_on_cpu(tiny)
    state = run(engine, lambda s: s.__iadd__(" " + lang.select("c", ["a", "b"])))
    space, a, b = engine.get_tokenizer().convert_tokens_to_ids(["▁", "a", "b"])
    expected = tiny.logits([space])[0].log_softmax(0)[[a, b]]
    scores = state.get_meta_info("c")["normalized_prompt_logprobs"]
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)
    assert state["c"] == "ab"[expected.argmax()]
    with pytest.raises(sidecar.RequestError, match="needs some text"):
        run(engine, lambda s: s.__iadd__(lang.select(choices=["a", "b"])))


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_spell_their_text_with_merging_tokens(start_on_cpu, tmp_path, seed):
    tiny = make_merging(tmp_path, 3 + seed % 2)
    engine, rng = start_on_cpu(tiny), random.Random(seed)

    def body(s):
        s += "b"
        for _ in range(40):
            stop = rng.choice(["\n", "b", "ba", "a "])
            s += rng.choice(["a", "\n", " b", stop, lang.select(choices=["a", "b\n"])])
            s += lang.gen(max_tokens=4, stop=stop, no_stop_trim=rng.random() < 0.2)
        s += " b"

    state = run(engine, body)
    assert_true(tiny, trajectory := state.trajectory())
    assert engine.get_tokenizer().decode(trajectory.token_ids) == state.text()


def test_errors_name_their_cause_and_spare_the_other_runs(engine):
    @lang.function
    def program(s, divisor):
        s += str(1 / divisor) + lang.gen("a", 2)

    with pytest.warns(UserWarning, match="1 of 2 runs failed.*ZeroDivision"):
        good, bad = program.run_batch([(1,), (0,)], backend=engine)
    assert good.trajectory() and isinstance(bad.error(), ZeroDivisionError)
    for read in (
        bad.trajectory,
        bad.text,
        lambda: bad.ret_value,
        lambda: program.run(0, backend=engine, stream=True)["a"],
    ):
        with pytest.raises(ZeroDivisionError):
            read()
    for body, cause in [
        (lambda s: s.fork(2).__iadd__("a" + lang.gen(top_p=3)), "top_p"),  # and nobody reads them
        (lambda s: s.user(lang.user("a")), "cannot begin within"),
        (lambda s: s.__iadd__(lang.user_end()), "no open turn"),
        (lambda s: s.__iadd__(3), "not int"),
        (lambda s: f"{lang.gen()}", "f-string"),
        (lambda s: lang.gen(16), "variable's name"),
        (lambda s: lang.select(choices=["a"], choices_method="greedy"), "is a function"),
        (lambda s: s.user(lang.gen(stop_token_ids=2)), "list of token ids"),
        (lambda s: lang.gen(n=2), "fork the state"),
        (lambda s: lang.gen(top_pp=1), "did you mean 'top_p'"),
        (lambda s: lang.select(choices="ab"), "list of strings"),
        (lambda s: s.fork(10**6), "forks"),
        (lambda s: s.fork().join("both"), "gather_variable"),
        (lambda s, needed: None, "needed"),
        (lambda s: (yield), "without yield"),
        (lambda s: (fork := s.fork()[0]).error() or fork.user(lang.gen(top_p=3)), "top_p"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            run(engine, body)
    with pytest.raises(sidecar.ConfigError, match="set_default_backend"):
        program.run(1)

    engine.pause_generation("in_place")
    state = program.run(1, backend=engine, stream=True)
    while not engine.abort_request(abort_all=True):
        pass
    with pytest.raises(sidecar.EngineStateError, match="abort_request"):
        state.text()


def test_a_tool_that_truncates_with_the_engines_tokenizer_cuts_no_prompt(engine, monkeypatch):
    backend, tokenizer = lang.EngineBackend(engine), engine.get_tokenizer()
    tokenizer("abc", truncation=True, max_length=2)
    # As if another thread did that again just before each text is encoded.
    monkeypatch.setattr(tokenizer, "set_truncation_and_padding", lambda **_: None)
    assert len(run(backend, lambda s: s.__iadd__("abcdef")).trajectory().token_ids) == 7


def test_an_engines_backends_share_a_copy_of_its_tokenizer_that_goes_with_it(engine):
    owner = SimpleNamespace(
        get_tokenizer=engine.get_tokenizer, get_server_info=engine.get_server_info
    )
    copied = weakref.ref(lang.EngineBackend(owner)._encoder._tokenizer)
    assert lang.EngineBackend(owner)._encoder._tokenizer is copied()
    del owner
    gc.collect()
    assert copied() is None


def test_text_before_the_first_turn_brings_no_second_bos(engine):
    ids = run(engine, lambda s: s.__iadd__("Notes" + lang.user("a"))).trajectory().token_ids
    assert engine.get_tokenizer().decode(ids) == "<s>Notes[Be brief.]user: a"
    assert run(engine, lambda s: s.__iadd__("<s>a")).trajectory().token_ids.count(BOS) == 1


def test_a_fork_that_is_kept_keeps_no_thread(engine):
    state = run(engine, lambda s: s.fork(3).__iadd__("a" + lang.gen("a", 1)))
    for each in threading.enumerate():
        if each.name.startswith("sidecar-fork"):
            each.join(5)
            assert not each.is_alive()
    fork = state.ret_value[0]
    fork += lang.gen("b", 1)
    assert "b" in fork


@pytest.mark.parametrize("stop", [{"stop": "</s>"}, {"stop_token_ids": [EOS]}])
def test_an_untrimmed_end_of_turn_comes_once(engine, stop):
    params = {"ignore_eos": True, "no_stop_trim": True, "logit_bias": {EOS: 100}}
    added = lang.assistant(lang.gen(**params, **stop))
    state = run(engine, lambda s: s.__iadd__(lang.user("a") + added + lang.user("b")))
    trajectory = state.trajectory()
    assert trajectory.token_ids.count(EOS) == 2 and sampled(trajectory)[-1] == EOS


def test_the_eos_that_ends_a_conversation_is_no_part_of_a_turn(engine):
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt else eos_token }}"
    )

    def body(s):
        s += lang.user("a")
        with s.var_scope("v"):
            s += lang.assistant("b")
        s += "loose" + lang.user("c")

    state = run(lang.EngineBackend(engine, chat_template=source), body)
    assert (state["v"], state.text()) == ("assistant: b;", "user: a;assistant: b;looseuser: c;")
