"""A sample's text as its replies show it: without its stop string, and without skipped tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import FinishReason
from sidecar.text.detokenizer import UNFINISHED, Decode, Detokenizer
from sidecar.text.stop_strings import PartialStop, first_new_stop
from sidecar.text.tokenizer import Tokenizer


class OutputText:
    """Decodes one sample for its replies. Trimming a stop changes the text, never the ids."""

    def __init__(self, engine_request: EngineRequest, tokenizer: Tokenizer) -> None:
        params = engine_request.params
        skips, spaces = params.skip_special_tokens, params.spaces_between_special_tokens
        self._trims = not params.no_stop_trim
        self._stops = params.stop if self._trims else ()
        decode: Decode = partial(tokenizer.decode, skip_special=skips, space_special=spaces)
        is_hidden = None
        if self._stops and skips:
            decode = tokenizer.decoder_for_stops(self._stops, skips, spaces)
            is_hidden = tokenizer.spelled_by(self._stops)
        self._start = partial(_FullText, decode, engine_request.prompt_ids, is_hidden)
        self._stream: tuple[_FullText, PartialStop] | None = None

    def grow(self, new_tokens: list[int]) -> str:
        """Add a stream's new tokens, and return all of its text that is sure to stay."""
        self._stream = self._stream or (self._start(), PartialStop(self._stops))
        full, partial_stop = self._stream
        full.extend(new_tokens)
        return full.shown(partial_stop.start_in(full.text))

    def finish(self, tokens: list[int], reason: FinishReason) -> tuple[str, FinishReason]:
        """Return the final text. A stop token may complete a stop string, which then matched."""
        matched = reason.get("matched") if self._trims else None
        full = self._start()
        full.extend(tokens if matched is None else tokens[:-1])
        before = full.whole
        if matched is None or not self._stops:
            return full.shown(len(before)), reason
        whole = self._start()
        whole.extend(tokens)
        found = first_new_stop(whole.whole, len(before.rstrip(UNFINISHED)), self._stops)
        if isinstance(matched, int) and not (found and found[1] < len(before)):
            return full.shown(len(before)), reason
        stop, start = found or (matched, len(whole.whole))
        return whole.shown(start), reason | {"matched": stop}


class _FullText(Detokenizer):
    """Decoded text to seek stop strings in, with the special tokens that replies hide."""

    def __init__(
        self, decode: Decode, prompt: Sequence[int], is_hidden: Callable[[int], bool] | None
    ) -> None:
        super().__init__(decode, prompt)
        self._is_hidden, self._hidden = is_hidden, list[tuple[int, int]]()

    def extend(self, tokens: Sequence[int]) -> None:
        runs = groupby(tokens, self._is_hidden) if self._is_hidden else [(False, tokens)]
        for is_hidden, run in runs:
            start = len(self.whole)
            super().extend([*run])
            if is_hidden:
                self._hidden.append((start, len(self.whole)))

    def shown(self, length: int) -> str:
        """Its first `length` characters, without the hidden tokens."""
        text, edges = self.whole[:length], [0, *(at for span in self._hidden for at in span), None]
        return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
