"""Text that is added to ids, held to the tokenizer's own encoding of the whole text."""

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from sidecar import lang
from sidecar.text.continuation import Continuation, trailing_space
from tests.tiny import make_tiny

CORPUS = ["the players were playing, and replayed 120 plays.\n\n  the end\nis <near>/|"] * 3
TEXT = "the players<|end|>were replaying,\n\n  and 1201 plays <|end|>\nended. the<|eat|>  end"
KINDS = ["bytes", "bytes with a space", "metaspace", "dummy prefix", "unigram", "wordpiece"]


def train(kind):
    core, options = Tokenizer(models.BPE()), {"vocab_size": 70, "show_progress": False}
    trainer = trainers.BpeTrainer(**options)
    as_llama = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
    if kind.startswith("bytes"):
        core.pre_tokenizer = pre.ByteLevel(add_prefix_space=kind != "bytes")
        core.decoder = decoders.ByteLevel()
    elif kind == "metaspace":
        core.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Sequence(as_llama)
        trainer = trainers.BpeTrainer(max_token_length=6, **options)
    elif kind == "dummy prefix":  # as in Llama 2, after each special token too
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
        core.decoder = decoders.Sequence(as_llama)
        trainer = trainers.BpeTrainer(max_token_length=6, **options)
    elif kind == "unigram":  # as in T5, which drops white space
        core, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**options)
        core.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
        core.decoder = decoders.Metaspace()
    else:
        core = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        core.pre_tokenizer, core.decoder = pre.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
        trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"], **options)
    core.train_from_iterator(CORPUS, trainer)
    core.add_special_tokens(["<|end|>", AddedToken("<|eat|>", rstrip=True, special=True)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def assert_every_cut_holds(tokenizer, text):
    continuation, encode = Continuation(tokenizer), tokenizer.encode
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    spans = [*zip(whole["input_ids"], whole["offset_mapping"], strict=True)]
    special = [span for token, span in spans if token in tokenizer.added_tokens_decoder]
    for cut in range(1, len(text)):
        if any(start < cut < end for start, end in special):
            continue
        before = encode(text[:cut], add_special_tokens=False)
        ids = before + continuation.encode(before, text[cut:], trailing_space(text[:cut]))
        assert tokenizer.decode(ids) == tokenizer.decode(whole["input_ids"]), text[cut:]
        if whole["input_ids"][: len(before)] == before:
            assert ids == whole["input_ids"], text[cut:]
        later = [token for token, (start, _) in spans if start > cut]
        assert ids[len(ids) - len(later) :] == later, text[cut:]


@pytest.mark.parametrize("kind", KINDS)
def test_text_cut_anywhere_gets_the_tokens_of_the_whole(kind):
    assert_every_cut_holds(train(kind), TEXT)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_sessions_and_programs_add_text_so(start_on_cpu, tmp_path, kind):
    tokenizer = train(kind)
    tiny = make_tiny(tmp_path, "llama", bos_token_id=None, eos_token_id=None)
    tokenizer.save_pretrained(tmp_path)
    engine, parts = start_on_cpu(tiny), ["the pla", "yers ", "were", ", and", " replayed"]
    after = {"id": engine.open_session()}
    for part in parts:
        reply = engine.generate(part, {"max_new_tokens": 0}, session_params=after)
        after["rid"] = reply["meta_info"]["id"]

    @lang.function
    def program(s):
        for part in parts:
            s += part + lang.gen(max_tokens=0)

    expected = tokenizer.decode(tokenizer.encode("".join(parts)))
    assert tokenizer.decode(reply["prompt_ids"]) == expected
    assert program.run(backend=engine).trajectory().token_ids == reply["prompt_ids"]
