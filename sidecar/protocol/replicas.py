"""The calls that only a server answers: what a client or a router needs to know of it."""

from typing import Any, ClassVar

import msgspec

from sidecar.protocol.call import Call

WEIGHTS = ""  # their key among the stamps; the others are adapters' names


class GetModelInfo(Call[dict[str, Any]]):
    """For the model's config files, from which a client learns the names of its tensors."""

    METHOD: ClassVar = "GET"


class GetTokenizerFiles(Call[dict[str, str]]):
    """For the tokenizer's files by name, in base64."""

    METHOD: ClassVar = "GET"


class ReplicaStatus(msgspec.Struct):
    """A stamp is the number of the router's update that the weights or an adapter stem from."""

    server_id: str
    source: dict[str, Any]  # where its first weights came from
    stamps: dict[str, int | None]  # 0 at its start; negative while it catches up
    arriving_stamps: dict[str, int]  # of the updates that are under way
    num_unfinished: int
    tp_size: int
    is_incremental: bool


class GetReplicaStatus(Call[ReplicaStatus], tag="replica/status"):
    """A router's poll, which never waits for the worker."""

    METHOD: ClassVar = "GET"

    @classmethod
    def from_body(cls, body: Any) -> ReplicaStatus:
        return msgspec.convert(body, ReplicaStatus)


class Restamp(Call[None], tag="replica/restamp"):
    """Replace the weights' stamp, unless they have changed meanwhile."""

    old: int
    new: int


class Relabel(Call[None], tag="replica/relabel"):
    """Give the weights another version, if they have this stamp."""

    stamp: int
    version: str
