"""Guided decoding: turns JSON schemas, regexes and EBNF into token masks, with llguidance."""

import functools
import threading
from collections.abc import Collection
from typing import Any

import numpy as np

from sidecar.errors import RequestError
from sidecar.text.grammar_vocabulary import GrammarVocabulary
from sidecar.text.large_stack import call_on_large_stack
from sidecar.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 256
# The compiler recurses along a chain of references, and an overflow would end the process. The
# longest chain that a grammar's length allows takes about 70 MiB.
_STACK_BYTES = 512 * 2**20
# Free whitespace lets a model fill its whole answer with it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarMatcher:
    """Tracks one sample's place in its grammar."""

    def __init__(self, start: Any, executor: Any, vocab_size: int) -> None:
        self._start, self.executor, self.vocab_size = start, executor, vocab_size

    @functools.cached_property
    def state(self) -> Any:
        """Copied on first use: that can take megabytes, which a waiting sample does not need."""
        return self._start.deep_copy()

    @property
    def problem(self) -> str:
        return self.state.get_error()

    def advance(self, token: int) -> None:
        self.state.consume_token(token)


class GrammarCompiler:
    """Compiles each grammar once, on the caller's thread, so that the core never waits for it."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        compile_ = functools.partial(call_on_large_stack, _STACK_BYTES, self._compile)
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(compile_)
        self._lock = threading.Lock()

    def matcher(self, kind: str, text: str) -> GrammarMatcher:
        with self._lock:
            return GrammarMatcher(self._compiled(kind, text), self._executor, self._vocabulary.size)

    @functools.cached_property
    def _executor(self) -> Any:
        from llguidance import LLExecutor

        return LLExecutor()

    @functools.cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        if self._tokenizer is None or not self._eos_ids:
            raise ValueError("the engine needs a tokenizer and an EOS token for that")
        return GrammarVocabulary(self._tokenizer.for_callers, self._vocab_size, self._eos_ids)

    def _compile(self, kind: Any, text: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits, grammar_from, regex_to_lark
        from llguidance.gbnf_to_lark import is_lark_syntax

        try:
            if kind == "json_schema":
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=JSON_STYLE)
            elif kind == "regex":  # else \d would draw digits of any script
                if (len(text) - len(text.rstrip("\\"))) % 2:
                    raise ValueError("it ends with a lone backslash")
                grammar = grammar_from("lark", f"start: /{regex_to_lark(text, 'dws')}/")
            else:
                grammar = grammar_from(kind, text)
            limits = LLParserLimits(verbose_errors=False)
            tokens = self._vocabulary.for_grammar(text, kind == "ebnf" and is_lark_syntax(text))
            state = LLMatcher(tokens, grammar, log_level=0, limits=limits)
            state.compute_bitmask()  # shows a grammar that nothing matches
            if state.is_error():
                is_empty = state.get_error().startswith("NoExtension")
                raise ValueError("nothing matches it" if is_empty else state.get_error())
        except ValueError as problem:
            raise RequestError(f"cannot use this {kind}: {str(problem)[:500]}", kind) from None
        return state


def named_tokens(tokenizer: Any) -> dict[str, int]:
    """Of a transformers tokenizer, the added tokens that no text in a grammar matches."""
    from llguidance.hf import from_tokenizer

    added = tokenizer.added_tokens_decoder
    vocabulary = from_tokenizer(tokenizer, eos_token=tokenizer.eos_token_id or 0)
    return {each.content: i for i, each in added.items() if vocabulary.is_special_token(i)}


def next_token_masks(matchers: list[GrammarMatcher]) -> np.ndarray:
    """A row of int32 words for each matcher, with a bit set for each token that it allows.

    It also has the ids of a tokenizer that has more than its model.
    """
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    first = matchers[0]
    masks = allocate_token_bitmask(len(matchers), first.vocab_size)
    rows = [(matcher.state, row) for row, matcher in enumerate(matchers)]
    fill_next_token_bitmask_par(first.executor, rows, masks)
    return masks
