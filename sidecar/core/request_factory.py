"""Gives a request what cannot be sent: its stop search, grammar, processor and thinking budget."""

import pkgutil
from collections.abc import Callable
from functools import cached_property
from typing import Any

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError, RequestError, suggest
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import Sink
from sidecar.scheduler.request import Request
from sidecar.text.grammar import GrammarCompiler
from sidecar.text.stop_strings import StopChecker
from sidecar.text.thinking import ThinkingBudget, ThinkingTags
from sidecar.weights.checkpoint.model_files import ModelFiles


class RequestFactory:
    """Makes the scheduler's requests. It runs off the core's thread, as grammars compile slowly."""

    def __init__(self, config: EngineConfig, files: ModelFiles) -> None:
        self._tokenizer = files.tokenizer
        self._processors = _import_processors(config.custom_logit_processors)
        self.grammars = GrammarCompiler(files.tokenizer, files.spec.vocab_size, files.eos_ids)

    def make(self, given: EngineRequest, sink: Sink) -> Request:
        params, watcher = given.params, None
        if params.stop and self._tokenizer:
            decode = self._tokenizer.decoder_for_stops(params.stop, params.skip_special_tokens)
            watcher = StopChecker(decode, given.prompt_ids, params.stop)
        matcher = self.grammars.matcher(*grammar) if (grammar := params.grammar) else None
        budget = params.thinking_budget
        thinking = ThinkingBudget(self._tags, budget, given.prompt_ids) if budget else None
        return Request(given, sink, watcher, matcher, self._processor(given.processor), thinking)

    @cached_property
    def _tags(self) -> ThinkingTags:
        return ThinkingTags(self._tokenizer)

    def _processor(self, given: Any) -> Callable[..., Any] | None:
        if not isinstance(given, str):
            return given
        if given not in self._processors:
            raise RequestError(
                f"custom_logit_processor {given!r:.60} is not among the names registered at start "
                f"in custom_logit_processors{suggest(given, self._processors)}"
            )
        return self._processors[given]


def _import_processors(paths: dict[str, str]) -> dict[str, Callable[..., Any]]:
    processors = {}
    for name, path in paths.items():
        try:
            found = pkgutil.resolve_name(path)
            processors[name] = found() if isinstance(found, type) else found
        except Exception as problem:
            raise ConfigError(f"cannot load the logit processor {path!r}: {problem!r}") from problem
        if not callable(processors[name]):
            raise ConfigError(f"the logit processor {path!r} is not callable")
    return processors
