"""The description of one step, from the scheduler to the runner."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from sidecar.config import PAGE_SIZE
from sidecar.scheduler.request import Request

_EMPTY = np.zeros(0, np.int64)
_Packed = dict[str, tuple[tuple[int, ...], bytes]]


class PromptSpan(NamedTuple):
    """Adjacent tokens of a batch whose logits score the prompt tokens that follow them."""

    requests: list[Request]
    first_token: int
    targets: list[int]


class Batch(msgspec.Struct):
    """One step, in which each row computes the last `query_lens` of its `kv_lens` tokens.

    Decode rows come first. Each has one token, which waits on the device in its request slot.
    Prefill rows follow, and one may read pages that another writes in the same step.
    """

    query_lens: np.ndarray
    kv_lens: np.ndarray
    page_table: np.ndarray  # [row, page]; entries past a row's length mean nothing
    owners: list[Request] = []  # whose tokens each row has
    samplers: list[Request] = []  # each gets one token from this step
    req_slots: np.ndarray = _EMPTY  # the samplers', which start with those of the decode rows
    group_sizes: np.ndarray = _EMPTY  # runs of adjacent decode rows
    shared_lens: np.ndarray = _EMPTY  # leading tokens for which a run has the same pages
    extras: dict[str, np.ndarray] = {}  # what the forward pass needs to know of the owners
    page_moves: np.ndarray = _EMPTY  # from `SlidingWindowPool.take_moves`
    # If layers are recurrent, for each request: its state slot, the pages that the state covers,
    # and the position and the number of its new tokens.
    state_rows: np.ndarray = _EMPTY.reshape(0, 4)

    # If there are prefill rows:
    token_ids: np.ndarray = _EMPTY  # theirs, end to end
    sampler_rows: np.ndarray = _EMPTY  # a group's members all draw from their one row
    block_copies: np.ndarray = _EMPTY  # sources and targets, for members' own last pages
    state_loads: np.ndarray = _EMPTY  # the same for states, before the forward pass
    state_saves: np.ndarray = _EMPTY  # and after it
    scored_spans: list[PromptSpan] = []
    embedded_spans: list[tuple[int, np.ndarray]] = []  # a first token, and embeddings from there on

    @property
    def is_decode_only(self) -> bool:
        return not len(self.token_ids)

    @property
    def num_decode_rows(self) -> int:
        return int(self.query_lens.sum()) - len(self.token_ids)

    def token_places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each computed token's position in its sequence, and its slot in the KV pool."""
        rows = np.repeat(np.arange(len(self.kv_lens)), self.query_lens)
        places = np.arange(len(rows)) + (self.kv_lens - self.query_lens.cumsum())[rows]
        return places, self.page_table[rows, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE

    def pack(self) -> tuple[_Packed, _Packed]:
        """For the other ranks, which get its integers and none of its requests."""
        fields = msgspec.structs.asdict(self).items()
        arrays = {name: each for name, each in fields if isinstance(each, np.ndarray) and each.size}
        return _pack(arrays), _pack(self.extras)

    @classmethod
    def unpack(cls, arrays: _Packed, extras: _Packed) -> "Batch":
        return cls(**_unpack(arrays), extras=_unpack(extras))


def _pack(arrays: dict[str, Any]) -> _Packed:
    return {k: (np.shape(each), np.asarray(each, np.int32).tobytes()) for k, each in arrays.items()}


def _unpack(packed: _Packed) -> dict[str, Any]:
    return {
        name: np.frombuffer(data, np.int32).reshape(shape).astype(np.int64)
        for name, (shape, data) in packed.items()
    }
