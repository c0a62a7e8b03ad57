"""The half of an engine that has the tokenizer."""

from collections.abc import Callable
from functools import partial

from sidecar.config import EngineConfig
from sidecar.errors import EngineStateError
from sidecar.frontend.attachments import Attachments
from sidecar.frontend.input_processor import InputProcessor, check_named_tokens
from sidecar.frontend.pause_tracker import PauseTracker
from sidecar.frontend.pending_call import PendingCall
from sidecar.frontend.prompts import MAX_SAMPLES_PER_CALL, PromptReader
from sidecar.frontend.reply_builder import ReplyBuilder
from sidecar.frontend.scoring import Scoring, require_task
from sidecar.frontend.sessions import Branch, Sessions
from sidecar.protocol.channel import CoreLink
from sidecar.protocol.generate import EngineRequest, Generate, SequenceCall
from sidecar.protocol.outputs import EngineOutput
from sidecar.protocol.replies import Reply
from sidecar.protocol.scoring import ScoringCall
from sidecar.text.stray_tokens import StrayTokens
from sidecar.text.tokenizer import Tokenizer
from sidecar.weights.checkpoint.model_files import ModelFiles


class Frontend:
    """Turns a call that generates or scores into checked requests for a core, and replies."""

    def __init__(
        self,
        config: EngineConfig,
        files: ModelFiles,
        link: CoreLink,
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
        self.pauses, self.sessions = PauseTracker(), Sessions()
        self._scoring = Scoring(files.spec, self.reader, attachments)
        self._input_processor = InputProcessor(
            self.reader, attachments, self.sessions, files.eos_ids, config.random_seed or 0
        )

    def prepare(self, call: SequenceCall, is_incremental: bool = False) -> PendingCall:
        """Check and tokenize. Nothing reaches the core until the result is waited for."""
        if isinstance(call, Generate):
            return self._generate(call, is_incremental or self._is_incremental)
        return self._score(call)

    def require_tokenizer(self) -> Tokenizer:
        if self._files.tokenizer is None:
            raise EngineStateError("the engine has no tokenizer (skip_tokenizer_init)")
        return self._files.tokenizer

    def _generate(self, call: Generate, is_incremental: bool) -> PendingCall:
        require_task(self._files.spec.task, "generate", "generate")
        requests, is_batch, branches = self._input_processor.process(call)
        if not call.verbatim:
            self._strays.check(requests, {rid: len(each.history) for rid, each in branches.items()})
        new_shaper = partial(self._new_shaper, is_incremental, branches)
        return PendingCall(self._link, self.pauses, requests, new_shaper, is_batch=is_batch)

    def _score(self, call: ScoringCall) -> PendingCall:
        job = self._scoring.plan(call)
        requests = job.requests
        self.reader.check_call_size(len(requests), sum(len(each.prompt) for each in requests))
        num_labels = sum(len(each.logprobs.token_ids) for each in requests if each.logprobs)
        check_named_tokens("label_token_ids", num_labels)
        if not call.verbatim:
            self._strays.check(requests, {})
        return PendingCall(
            self._link, self.pauses, requests, lambda _: lambda output: {"last": output},
            is_batch=True, finish=lambda replies: job.finish([each["last"] for each in replies]),
        )  # fmt: skip

    def _new_shaper(
        self, is_incremental: bool, branches: dict[str, Branch], request: EngineRequest
    ) -> Callable[[EngineOutput], Reply]:
        builder = ReplyBuilder(request, self._files.tokenizer, is_incremental)

        def add_and_record(output: EngineOutput) -> Reply:
            reply = builder.add(output)
            if output.finish_reason:
                self._strays.remember(request, builder.tokens)
                if branch := branches.get(request.rid):
                    self.sessions.record(branch, request.rid, request.prompt, builder.tokens)
            return reply

        return add_and_record
