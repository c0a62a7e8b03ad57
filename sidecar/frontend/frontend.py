"""The half of an engine that has the tokenizer. It makes calls for a core to serve."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sidecar.config import EngineConfig
from sidecar.errors import RequestError, suggest
from sidecar.frontend.attachments import Attachments
from sidecar.frontend.input_processor import GenerateArguments, InputProcessor, check_named_tokens
from sidecar.frontend.pause_tracker import PauseTracker
from sidecar.frontend.pending_call import PendingCall
from sidecar.frontend.prompts import MAX_SAMPLES_PER_CALL, PromptReader
from sidecar.frontend.replies import Reply, ReplyBuilder
from sidecar.frontend.scoring import Job, Scoring, require_task
from sidecar.frontend.sessions import Branch, Sessions
from sidecar.protocol.generate import EngineOutput, EngineRequest, Link
from sidecar.text.stray_tokens import StrayTokens
from sidecar.weights.checkpoint.model_files import ModelFiles


class Frontend:
    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        link: Link,
        context_length: int,
        max_samples: int = MAX_SAMPLES_PER_CALL,
        allows_paths: bool = False,
    ) -> None:
        self._files, self._link = files, link
        self._is_incremental = config.incremental_streaming_output
        text_config = files.spec.hf_config.get_text_config()
        self.reader = PromptReader(
            files.tokenizer, text_config, context_length, config.allow_auto_truncate, max_samples
        )
        placeholders = [*files.vision.placeholder_ids.values()] if files.vision else []
        self._strays = StrayTokens(files.tokenizer, text_config, files.eos_ids, placeholders)
        attachments = Attachments(config, files.spec, context_length, allows_paths)
        self.holds, self.sessions = PauseTracker(), Sessions()
        self.scoring = Scoring(files.spec, self.reader, attachments)
        self._input_processor = InputProcessor(
            self.reader, attachments, self.sessions, files.eos_ids, config.random_seed or 0
        )

    def generate(self, given: GenerateArguments, is_incremental: bool | None = None) -> PendingCall:
        require_task(self._files.spec.task, "generate", "generate")
        engine_requests, is_batch, branches = self._input_processor.accept(given)
        if not given.verbatim:
            self._strays.check(
                engine_requests, {rid: len(each.history) for rid, each in branches.items()}
            )
        is_incremental = self._is_incremental if is_incremental is None else is_incremental
        new_shaper = partial(self._new_shaper, is_incremental, branches)
        return PendingCall(self._link, self.holds, engine_requests, new_shaper, is_batch=is_batch)

    def score(self, job: Job, verbatim: bool = False) -> PendingCall:
        listed = job.engine_requests
        self.reader.check_call_size(len(listed), sum(len(each.prompt) for each in listed))
        num_labels = sum(len(each.logprobs.token_ids) for each in listed if each.logprobs)
        check_named_tokens("label_token_ids", num_labels)
        if not verbatim:
            self._strays.check(listed, {})
        return PendingCall(
            self._link, self.holds, job.engine_requests, lambda _: lambda report: {"last": report},
            is_batch=True, finish=lambda replies: job.finish([each["last"] for each in replies]),
        )  # fmt: skip

    def _new_shaper(
        self, is_incremental: bool, branches: dict[str, Branch], engine_request: EngineRequest
    ) -> Callable[[EngineOutput], Reply]:
        builder = ReplyBuilder(engine_request, self._files.tokenizer, is_incremental)

        def add_and_record(progress: EngineOutput) -> Reply:
            reply = builder.add(progress)
            if progress.finish_reason:
                self._strays.remember(engine_request, builder.tokens)
                if branch := branches.get(engine_request.rid):
                    self.sessions.record(
                        branch, engine_request.rid, engine_request.prompt, builder.tokens
                    )
            return reply

        return add_and_record


def _refuse_unsupported(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        known = [field.name for field in dataclasses.fields(GenerateArguments)[:-1]]
        raise RequestError(f"unsupported argument {name!r}{suggest(name, known)}")


def generate_fields(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From the arguments of an engine's `generate`, by name."""
    fields = {name: value for name, value in arguments.items() if name != "self"}
    _refuse_unsupported(fields.pop("unsupported"))
    return fields
