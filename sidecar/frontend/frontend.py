"""The half of an engine that has the tokenizer."""

from functools import partial

from sidecar.config import EngineConfig
from sidecar.errors import EngineStateError
from sidecar.frontend.input_processor import InputProcessor, check_named_tokens
from sidecar.frontend.pause_tracker import PauseTracker
from sidecar.frontend.pending_call import PendingCall
from sidecar.frontend.prompts import MAX_SAMPLES_PER_CALL, PromptReader
from sidecar.frontend.reply_builder import ReplyBuilder
from sidecar.frontend.scoring import Scoring, require_task
from sidecar.frontend.sessions import Branch, Sessions
from sidecar.models.wrappers import placeholder_ids
from sidecar.protocol.channel import CoreLink
from sidecar.protocol.generate import Generate, SequenceCall
from sidecar.protocol.outputs import EngineOutput
from sidecar.protocol.replies import Reply, SampledWith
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
        self._sampled_with: SampledWith = {"fp32_head": True} if config.enable_fp32_lm_head else {}
        if config.trainer_dtype and config.serves_lora:
            self._sampled_with["trainer_dtype"] = config.trainer_dtype
        self.reader = PromptReader(config, files, context_length, max_samples, allows_paths)
        text_config = files.spec.hf_config.get_text_config()
        placeholders = placeholder_ids(files.spec.hf_config)
        placeholders += [files.vision.image_mark] if files.vision else []
        self._strays = StrayTokens(files.tokenizer, text_config, files.eos_ids, placeholders)
        self.pauses, self.sessions = PauseTracker(), Sessions()
        self._scoring = Scoring(files.spec, self.reader)
        self._input_processor = InputProcessor(
            config, files.eos_ids, self.reader, self.sessions, getattr(files.spec, "hidden_size", 0)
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
        self.reader.check_scored(requests)
        if not call.verbatim:
            self._strays.check(requests, {rid: len(each.history) for rid, each in branches.items()})
        shaping = self._files.tokenizer, is_incremental, self._sampled_with
        builders = (ReplyBuilder(each, *shaping) for each in requests)
        shapers = [partial(self._reply, each, branches) for each in builders]
        return PendingCall(self._link, self.pauses, requests, shapers, is_batch=is_batch)

    def _score(self, call: ScoringCall) -> PendingCall:
        job = self._scoring.plan(call)
        requests = job.requests
        self.reader.check_scored(requests)
        self.reader.check_call_size(len(requests), sum(len(each.prompt) for each in requests))
        num_labels = sum(len(each.logprobs.token_ids) for each in requests if each.logprobs)
        check_named_tokens("label_token_ids", num_labels)
        if not call.verbatim:
            self._strays.check(requests, {})
        return PendingCall(
            self._link, self.pauses, requests, [lambda output: {"last": output}] * len(requests),
            is_batch=True, finish=lambda replies: job.finish([each["last"] for each in replies]),
        )  # fmt: skip

    def _reply(
        self, builder: ReplyBuilder, branches: dict[str, Branch], output: EngineOutput
    ) -> Reply:
        """As a method, it has an unfinished stream keep the engine alive."""
        reply, request = builder.add(output), builder.request
        if output.finish_reason:
            self._strays.remember(request, builder.tokens)
            if branch := branches.get(request.rid):
                self.sessions.record(branch, request.rid, request.prompt, builder.tokens)
        return reply
