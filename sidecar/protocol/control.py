"""The calls that steer an engine or ask for its state. `interface.py` says what each does."""

from typing import Annotated, Any, ClassVar, Literal, TypedDict

import msgspec

from sidecar.protocol.call import Call, like
from sidecar.protocol.idle import OneOf

PauseMode = Literal["abort", "retract", "in_place"]
_Tags = Annotated[Any, like(list[Literal["weights", "kv_cache", "cuda_graph"]])]


class OpenSession(Call[str | None]):
    """Opens a session. The result is its id, or None if that is taken."""

    IDLE: ClassVar = {"streaming": False, "timeout": None}

    session_id: str | None = None
    capacity_of_str_len: int | None = None  # SGLang's clients send it, and it binds nothing there


class CloseSession(Call[None]):
    """Forgets a session's turns."""

    session_id: str


class PauseGeneration(Call[None]):
    """Holds generation back. `mode` says what becomes of running requests."""

    IDLE: ClassVar = {"control_id": None}
    REPLY: ClassVar = {"message": "generation is paused", "status": "ok"}

    mode: Annotated[Any, like(PauseMode)] = "abort"


class ContinueGeneration(Call[None]):
    """Ends a pause."""

    IDLE: ClassVar = {"control_id": None, "torch_empty_cache": OneOf(True, False)}
    REPLY: ClassVar = {"message": "generation goes on", "status": "ok"}


class AbortRequest(Call[int]):
    """Ends the samples of `rid`, or all. The result is their number."""

    IDLE: ClassVar = {
        "finished_reason": None, "abort_message": None, "weight_versions": None,
        "prefill_weight_versions": None, "from_non_owner": False,
    }  # fmt: skip

    rid: str | None = None
    abort_all: bool = False


class FlushCache(Call[str]):
    """Empties the radix cache, or raises `NotFlushed` while requests are under way."""


class ReleaseMemoryOccupation(Call[None]):
    """Gives back the memory of these tags, or all."""

    tags: _Tags = None


class ResumeMemoryOccupation(Call[None]):
    """Takes the released memory of these tags again, or all."""

    tags: _Tags = None


class StartProfile(Call[None], kw_only=True):
    """Starts torch's profiler on the engine's steps."""

    IDLE: ClassVar = {
        "profile_by_stage": False, "profile_id": None, "merge_profiles": False,
        "profile_prefix": None, "profile_stages": None, "detailed_annotations": False,
        "req_type": 1,
    }  # fmt: skip
    REPLY: ClassVar = {"success": True, "message": "the profile has started"}

    output_dir: str = "."
    start_step: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    num_steps: Annotated[int, msgspec.Meta(ge=1, le=2**31)] = 2**31
    activities: Annotated[list[Literal["CPU", "GPU"]], msgspec.Meta(min_length=1)] | None = None
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Call[str]):
    """Writes the profiler's trace. The result is its path."""

    REPLY: ClassVar = {"success": True, "message": "the trace is written"}
    RESULT_KEY: ClassVar = "trace"


class DraftTraining(TypedDict):
    """What a draft head has been trained for."""

    steps: int
    tokens: int
    seconds: float
    agreement: float | None  # 1 less the total variation to the model, on rollouts new to the head


class TrainDraftHead(Call[DraftTraining]):
    """Trains the draft head on the cached rollouts, for at most `seconds`."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=600)]


class SaveDraftHead(Call[str]):
    """Writes the draft head to a folder. The result is its path."""

    RESULT_KEY: ClassVar = "folder"

    folder: Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class GetServerInfo(Call[dict[str, Any]]):
    """For the resolved arguments, the version and the engine's state."""

    METHOD: ClassVar = "GET"


class GetState(Call[dict[str, Any]]):
    """For the core's counters and flags: the `internal_states` of `GetServerInfo`."""


class Probe(Call[bool]):
    """For a health check. True means that a token was generated."""


class Shutdown(Call[None]):
    """Stops the backend, and fails its unfinished calls."""


SessionCall = OpenSession | CloseSession
BackendControl = (
    PauseGeneration | ContinueGeneration | AbortRequest | FlushCache | ReleaseMemoryOccupation
    | ResumeMemoryOccupation | StartProfile | StopProfile | GetServerInfo | GetState | Probe
    | TrainDraftHead | SaveDraftHead | Shutdown
)  # fmt: skip
