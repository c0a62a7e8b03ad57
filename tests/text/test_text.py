from functools import partial

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import sidecar
from sidecar import lang
from sidecar.text.detokenizer import Detokenizer
from sidecar.text.stop_strings import PartialStop, StopChecker
from sidecar.text.tokenizer import Tokenizer
from tests.tiny import VOCAB, save_byte_tokenizer

quick = settings(max_examples=200, deadline=None, derandomize=True)
texts = partial(st.text, "ab é€😀\n")


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    save_byte_tokenizer(path)
    return Tokenizer(str(path), None, False)


def encode(tokenizer, text):
    return tokenizer.for_callers.encode(text)


def decoder(tokenizer):
    return partial(tokenizer.decode, skip_special=True, space_special=True)


@quick
@given(st.lists(st.integers(0, VOCAB - 1) | st.sampled_from([94, 95, 172, 253]), max_size=120))
def test_token_by_token_equals_all_at_once_even_for_garbage(bytewise, tokens):
    decode = decoder(bytewise)
    detokenizer = Detokenizer(decode, [1])
    for token in tokens:
        detokenizer.extend([token])
        assert decode(tokens).startswith(detokenizer.text)
    assert detokenizer.text + detokenizer.pending == decode(tokens)


def test_a_long_run_of_invalid_bytes_is_not_decoded_again_and_again(bytewise):
    lengths = []
    detokenizer = Detokenizer(lambda ids: lengths.append(len(ids)) or decoder(bytewise)(ids), [1])
    for _ in range(500):
        detokenizer.extend([95])
    assert detokenizer.text + detokenizer.pending == "\ufffd" * 500
    assert max(lengths) < 80


@quick
@given(texts(max_size=30), st.lists(texts(min_size=1, max_size=3), min_size=1, max_size=3))
def test_the_watcher_fires_on_the_first_token_that_completes_a_stop(bytewise, text, stops):
    decode, tokens = decoder(bytewise), encode(bytewise, text)
    watcher = StopChecker(decode, encode(bytewise, "ab"), stops)
    for count, token in enumerate(tokens, 1):
        found = [stop for stop in stops if stop in decode(tokens[:count])]
        assert watcher(token) in (found or [None])
        if found:
            break


def test_a_prompt_may_end_within_a_character(bytewise):
    tokens = encode(bytewise, "a€b")
    detokenizer = Detokenizer(decoder(bytewise), tokens[:2])
    detokenizer.extend(tokens[2:])
    assert detokenizer.text == "€b"


def test_sentencepiece_keeps_the_space_before_the_first_word(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    core.decoder = tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    detokenizer = Detokenizer(decoder(Tokenizer(str(tmp_path), None, False)), [0])
    for token in (1, 2, 7, 0):
        detokenizer.extend([token])
    assert detokenizer.text == " bc a"


@quick
@given(st.lists(texts(max_size=4), max_size=8), st.lists(texts(min_size=1, max_size=5), max_size=4))
def test_what_may_become_a_stop_is_held_back(pieces, stops):
    partial_stop, text = PartialStop(stops), ""
    for piece in pieces:
        text += piece
        starts = [at for at in range(len(text)) for stop in stops if stop.startswith(text[at:])]
        assert partial_stop.start_in(text) == min(starts, default=len(text))


def test_a_huge_text_is_not_tokenized_whole(start_on_cpu, tinies, monkeypatch):
    tiny, lengths, encode = tinies("llama", max_position_embeddings=2**15), [], Tokenizer.encode
    engine, cutting = (start_on_cpu(tiny, allow_auto_truncate=each) for each in (False, True))
    monkeypatch.setattr(
        Tokenizer,
        "encode",
        lambda self, texts, *rest: lengths.extend(map(len, texts)) or encode(self, texts, *rest),
    )
    huge, after = "ab " * 2**21, {"id": engine.open_session()}
    after["rid"] = engine.generate("a", session_params=after)["meta_info"]["id"]
    for call in [
        lambda: engine.generate(huge),
        lambda: engine.generate(huge, session_params=after),
        lambda: engine.generate([f"{index} {huge[: 2**16]}" for index in range(100)]),
        lambda: lang.function(lambda s: s.__iadd__(huge + lang.gen())).run(backend=engine),
    ]:
        with pytest.raises(sidecar.RequestError, match="no room in the context length"):
            call()
    with pytest.warns(UserWarning, match="first 32767"), pytest.raises(sidecar.RequestError):
        cutting.generate(huge)  # which the small pool then refuses
    assert sum(lengths) < 2**20
