"""Programs on an engine or a server of ours, which take and give token ids."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from sidecar.client.client import Client
from sidecar.errors import ConfigError, EngineStateError, NotFlushed, RequestError
from sidecar.interface import EngineInterface
from sidecar.lang.expressions import Select
from sidecar.lang.named_templates import named_template
from sidecar.lang.template import Template, TokenizerTemplate
from sidecar.lang.tokens import Encoder, Token, TokenBuffer, Trajectory
from sidecar.lang.transcript import OnText, Output, Transcript
from sidecar.protocol.replies import SettingsSpan


class EngineBackend:
    """An engine as a backend, with another chat template or with variables for its own.

    Its calls are `verbatim`, since a program never pads, and another replica may have sampled.
    """

    def __init__(
        self,
        engine: EngineInterface,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_name: str | None = None,
    ) -> None:
        self.engine, self._encoder = engine, _encoder_of(engine)
        if chat_template_name and (chat_template or chat_template_kwargs):
            raise ConfigError("chat_template_name goes with no chat_template or its kwargs")
        self._template: Template = (
            named_template(chat_template_name, self._encoder.decode(self._encoder.opening))
            if chat_template_name
            else TokenizerTemplate(
                engine.get_tokenizer(), chat_template, chat_template_kwargs or {}
            )
        )
        info = engine.get_server_info()
        self._is_incremental = info["incremental_streaming_output"]
        self._context_length = info["context_length"]

    def new_transcript(self) -> Transcript:
        return Transcript(self._template, TokenBuffer(self._encoder))

    def generate(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        assert transcript.tokens
        self._check_length(transcript.tokens.overflows(self._context_length))
        context, params = transcript.tokens.context(), self._template.with_stops(params)
        if not context:
            raise RequestError("gen needs some text before it")
        self._check_length(len(context) >= self._context_length)
        params.pop("return_logprob", None)
        more = {key: params.pop(key, None) for key in ("logprob_start_len", "top_logprobs_num")}
        reply: Any = self.engine.generate(
            None, params, context, return_logprob=True, image_data=transcript.images or None,
            stream=bool(on_text), verbatim=True, **more,
        )  # fmt: skip
        reply = self._read_stream(reply, on_text) if on_text else reply
        meta_info = reply["meta_info"]
        if (ending := meta_info["finish_reason"])["type"] == "abort":
            raise EngineStateError(f"a sample of the program was ended: {ending['message']}")
        tokens = [
            Token(token, logprob, span["version"], meta_info["sampled_with"])
            for span in meta_info["weight_versions"]
            for logprob, token, _ in meta_info["output_token_logprobs"][span["start"] : span["end"]]
        ]
        for place in meta_info.get("forced_positions", ()):
            tokens[place] = Token(tokens[place].id)
        matched = ending.get("matched")
        if matched is not None and params.get("no_stop_trim"):
            # The text skips a special token even so, and a turn's end would then come twice.
            matched = tokens[-1].id if tokens[-1].id in self._encoder.special else None
        kept, stop = self._encoder.split_at_stop(context, tokens, matched)
        return Output(reply["text"], meta_info, (context, kept, stop))

    def select(self, transcript: Transcript, request: Select) -> Output:
        """A choice may merge with the text before it, so all are scored from where they differ."""
        assert transcript.tokens
        self._check_length(transcript.tokens.overflows(self._context_length))
        sequences, start = self._continued(transcript, request.choices)
        if start < 1:  # a first token has no logprob, so here the choices may not merge with it
            sequences, start = self._continued(_encoded(transcript), request.choices)
        if start < 1:
            raise RequestError("select needs some text before it")
        images = [transcript.images] * len(sequences) if transcript.images else None
        given = self.engine.logprobs(sequences, start, image_data=images, verbatim=True)

        def alone() -> list[list[float]]:
            tails = [each[start:] for each in sequences]
            longer = [each for each in tails if len(each) > 1]
            scored = iter(self.engine.logprobs(longer, verbatim=True) if longer else ())
            return [[0.0, *(next(scored) if len(each) > 1 else ())] for each in tails]

        ranks = request.method(given, alone)
        best = request.choices[max(range(len(ranks)), key=ranks.__getitem__)]
        return Output(best, {"normalized_prompt_logprobs": [*map(fmean, given)]})

    def trajectory(self, transcript: Transcript) -> Trajectory:
        tokens = self._expanded(transcript)
        return Trajectory(
            [each.id for each in tokens],
            [int(each.weight_version is not None) for each in tokens],
            [each.logprob for each in tokens],
            [each.weight_version for each in tokens],
            [*_settings_spans(tokens)],
        )

    def cache_prefix(self, prefix_str: str) -> None:
        """Compute the KV of a text now, for the programs that will start with it."""
        if not (isinstance(prefix_str, str) and prefix_str):
            raise RequestError(f"cache_prefix takes some text, not {prefix_str!r:.40}")
        (tokens := TokenBuffer(self._encoder)).add_text(prefix_str, False)
        self._check_length(tokens.overflows(self._context_length))
        self.engine.generate(None, {"max_new_tokens": 0}, tokens.context(), verbatim=True)

    def flush_cache(self) -> bool:
        """Empty the radix cache. It raises while requests are under way."""
        if not (result := self.engine.flush_cache()).success:
            raise NotFlushed(result.message)
        return True

    def get_server_info(self) -> dict[str, Any]:
        return self.engine.get_server_info()

    get_server_args = get_server_info

    def _check_length(self, is_too_long: bool) -> None:
        """Even under `allow_auto_truncate`, as a trajectory must be what the model saw."""
        if is_too_long:
            raise RequestError(
                f"the program's text leaves no room in the context length of {self._context_length}"
            )

    def _continued(
        self, transcript: Transcript, choices: Sequence[str]
    ) -> tuple[list[list[int]], int]:
        """The ids with each choice, and the place from which they differ."""
        bare, *sequences = (
            [each.id for each in self._expanded(_encoded(transcript, choice))]
            for choice in ("", *choices)
        )
        shared = os.path.commonprefix([bare, *sequences])
        return sequences, min(len(shared), min(map(len, sequences)) - 1)

    def _expanded(self, transcript: Transcript) -> list[Token]:
        """With each image's placeholder as often as the model sees it."""
        assert transcript.tokens
        tokens = transcript.tokens.so_far()
        if not transcript.images:
            return tokens
        ids = [each.id for each in tokens]
        reply: Any = self.engine.generate(
            None, {"max_new_tokens": 0}, ids, image_data=transcript.images, verbatim=True
        )
        runs = zip(
            itertools.groupby(tokens, lambda each: each.id),
            itertools.groupby(reply["prompt_ids"]),
            strict=True,
        )
        expanded: list[Token] = []
        for (token, ours), (_, theirs) in runs:
            end = len(expanded) + len([*theirs])
            expanded += ours
            expanded += [Token(token)] * (end - len(expanded))
        return expanded

    def _read_stream(self, replies: Any, on_text: OnText) -> dict[str, Any]:
        """The whole reply, at the end of its stream."""
        text, lists = "", dict[str, list[Any]]()
        for reply in replies:
            text = text + reply["text"] if self._is_incremental else reply["text"]
            for key in reply["meta_info"] if self._is_incremental else ():
                if key.startswith("output_"):
                    lists.setdefault(key, []).extend(reply["meta_info"][key])
            on_text(text)
        return {"text": text, "meta_info": reply["meta_info"] | lists}


class RuntimeEndpoint(EngineBackend):
    """A sidecar server as a backend. The arguments are `Client`'s and `EngineBackend`'s."""

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        verify: str | os.PathLike[str] | None = None,
        chat_template_name: str | None = None,
        *,
        auth_token: str | None = None,
        **options: Any,
    ) -> None:
        client = Client(base_url, api_key=api_key, auth_token=auth_token, verify=verify)
        super().__init__(client, chat_template_name=chat_template_name, **options)


def _encoder_of(engine: EngineInterface) -> Encoder:
    """The engine's encoder, cached on it: it is slow to make, and each run may make a backend."""
    kept = vars(engine)
    if "_lang_encoder" not in kept:
        kept["_lang_encoder"] = Encoder(engine.get_tokenizer())
    return kept["_lang_encoder"]


def _settings_spans(tokens: list[Token]) -> Iterator[SettingsSpan]:
    end = 0
    for settings, run in itertools.groupby(each.sampled_with for each in tokens):
        start, end = end, end + len([*run])
        if settings:
            yield SettingsSpan(start=start, end=end, settings=settings)


def _encoded(transcript: Transcript, added: str = "") -> Transcript:
    """A copy whose ids are fixed."""
    (clone := transcript.copy()).add(added)
    assert clone.tokens
    clone.tokens.context()
    return clone
