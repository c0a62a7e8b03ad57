"""Where samples meet text, with a tokenizer in the manner of Llama 2 and Phi-3."""

import pytest
import tokenizers
import transformers
from tokenizers import decoders

from sidecar.lang.tokens import Encoder, Token, TokenBuffer


@pytest.fixture(scope="module")
def tokenizer():
    words = [*(f"<0x{each:02X}>" for each in range(256)), "▁", "a", "b", "▁b"]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "b")], byte_fallback=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    core.add_special_tokens([tokenizers.AddedToken("<|end|>", rstrip=True, special=True)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("prompt", "word", "stop", "after"),
    [
        ("a", "<|end|>", None, "<|end|>\na"),  # it swallows the line break
        ("a", "▁b", None, " ba"),
        ("a😀", "<0x0A>", "\n", "\na"),
    ],
)
def test_a_kept_stop_gives_the_ids_of_the_whole_text(tokenizer, prompt, word, stop, after):
    tokens = TokenBuffer(encoder := Encoder(tokenizer))
    tokens.add_text(prompt, False)
    context, sample = tokens.context(), Token(tokenizer.convert_tokens_to_ids(word), -1.0, "v")
    tokens.add_sample(context, *encoder.split_at_stop(context, [sample], stop or sample.id))
    tokens.add_text(after, False)
    assert tokens.context() == tokenizer.encode(prompt + after)
    assert sample in tokens.so_far()
