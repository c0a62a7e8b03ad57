"""The calls that open, read and close a server's episode, and what reading one gives."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypedDict

from sidecar.protocol.call import Call
from sidecar.protocol.replies import SettingsSpan


class _Lists(NamedTuple):
    token_ids: list[int]
    mask: list[int]  # 1 where the policy sampled the token, after exactly those before it
    logprobs: list[float]
    weight_versions: list[str | None]


class Trajectory(_Lists):
    """Four lists of one length. Where `mask` is 0, the logprob is 0 and the version is None.

    It unpacks into those four. Beside them, `sampled_with` has the settings of its samples.
    """

    sampled_with: Sequence[SettingsSpan] = ()

    def __new__(
        cls,
        token_ids: list[int],
        mask: list[int],
        logprobs: list[float],
        weight_versions: list[str | None],
        sampled_with: Sequence[SettingsSpan] = (),
    ) -> Self:
        self = super().__new__(cls, token_ids, mask, logprobs, weight_versions)
        self.sampled_with = sampled_with
        return self

    def _replace(self, **changes: Any) -> Self:
        changes.setdefault("sampled_with", self.sampled_with)
        return type(self)(**self._asdict() | changes)


class Turn(TypedDict):
    """One sample of an episode. Its tokens are those from `start` up to `end` of a trajectory."""

    id: str
    trajectory: int
    start: int
    end: int
    parent: int | None  # the turn whose ids its prompt carried on
    finish_reason: str
    is_guided: bool  # whether a grammar or a `logit_bias` had a say in its tokens


class EpisodeRecord(TypedDict):
    """All that an episode has recorded."""

    trajectories: list[dict[str, list[Any]]]  # each has a `Trajectory`'s fields
    turns: list[Turn]
    num_unfinished: int  # samples that are running, were aborted, or whose client left
    overridden: list[str]  # fields that the agent sent, and that the episode replaced


class OpenEpisode(Call[str]):
    """Gives the id of a new episode."""

    RESULT_KEY: ClassVar = "episode_id"

    sampling_params: dict[str, Any] | None = None
    lora_path: str | None = None


class GetEpisode(Call[EpisodeRecord]):
    """Gives what an episode has recorded so far."""

    episode_id: str


class CloseEpisode(Call[None]):
    """Forgets an episode, if it is open."""

    episode_id: str
