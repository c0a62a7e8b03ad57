"""A multi-turn program as TRL's rollout."""

from collections.abc import Mapping
from typing import Any, cast

from sidecar.errors import ConfigError, RequestError
from sidecar.integrations.aborts import AbortRetrier
from sidecar.interface import EngineInterface
from sidecar.lang import EngineBackend, State, Trajectory
from sidecar.lang.transcript import OnText, Output, Transcript

_TRL_COLUMNS = ("prompt_ids", "completion_ids", "logprobs", "env_mask")


class TrainerBackend(EngineBackend):
    """Runs programs with a trainer's template, and refuses what the trainer could not rescore."""

    def __init__(self, engine: EngineInterface, trainer: Any) -> None:
        if engine.get_server_info()["gather_prompts"]:
            raise ConfigError(
                "a program's turns differ from rank to rank, so it needs an engine on each"
            )
        # The trainer's tokenizer may have been given another template or EOS than the engine's.
        processor = trainer.processing_class
        tokenizer = getattr(processor, "tokenizer", processor)
        template = trainer.chat_template or processor.chat_template
        super().__init__(
            engine,
            chat_template=template.get("default") if isinstance(template, Mapping) else template,
            chat_template_kwargs=tokenizer.special_tokens_map | trainer.chat_template_kwargs,
        )
        self.engine = cast(Any, AbortRetrier(engine))  # only now: the engine keeps the encoder
        self._temperature = trainer.args.temperature

    def generate(
        self, transcript: Transcript, params: dict[str, Any], on_text: OnText | None
    ) -> Output:
        if params["temperature"] != self._temperature:
            raise RequestError(
                f"gen has temperature={params['temperature']}, and the trainer computes its "
                f"logprobs at {self._temperature}"
            )
        if transcript.images:
            raise RequestError("TRL takes no images from a rollout_func's program")
        return super().generate(transcript, params, on_text)

    def trajectory(self, transcript: Transcript) -> Trajectory:
        """If the policy sampled only stops, and all were cut, it ends with the last of them.

        That happens by chance, and must not end the training.
        """
        if any((whole := super().trajectory(transcript)).mask):
            return whole
        earlier = self.new_transcript()
        samples = [
            index for index, each in enumerate(transcript.pieces) if isinstance(each, Output)
        ]
        for piece in transcript.pieces[: max(samples, default=-1) + 1]:
            earlier.add(piece)
        return shorter if any((shorter := super().trajectory(earlier)).mask) else whole


def as_rollout(states: list[State]) -> dict[str, list[Any]]:
    """A `rollout_func`'s result. A completion runs from the first sampled token to the last."""
    rows = []
    for state in states:
        ids, mask, logprobs, _ = state.trajectory()
        if 1 not in mask:
            raise RequestError(
                "the program sampled no token in its own state, so there is nothing to train"
            )
        span = slice(mask.index(1), len(mask) - mask[::-1].index(1))
        extras = {} if state.ret_value is None else state.ret_value
        if not isinstance(extras, Mapping) or extras.keys() & {*_TRL_COLUMNS}:
            raise RequestError(
                f"a program returns None, or a dict for the reward functions without {_TRL_COLUMNS}"
            )
        columns = (ids[: span.start], ids[span], logprobs[span], mask[span])
        rows.append({**dict(zip(_TRL_COLUMNS, columns, strict=True)), **extras})
    return {key: [row.get(key) for row in rows] for key in {key: 0 for row in rows for key in row}}
