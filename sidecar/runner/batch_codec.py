"""Packs a batch for the other ranks, which get its integers and none of its requests."""

from typing import Any

import msgspec
import numpy as np

from sidecar.scheduler.batch import Batch

_Packed = dict[str, tuple[tuple[int, ...], bytes]]


def pack_batch(batch: Batch) -> tuple[_Packed, _Packed]:
    fields = msgspec.structs.asdict(batch).items()
    arrays = {name: each for name, each in fields if isinstance(each, np.ndarray) and each.size}
    return _pack(arrays), _pack(batch.extras)


def unpack_batch(arrays: _Packed, extras: _Packed) -> Batch:
    return Batch(**_unpack(arrays), extras=_unpack(extras))


def _pack(arrays: dict[str, Any]) -> _Packed:
    return {k: (np.shape(each), np.asarray(each, np.int32).tobytes()) for k, each in arrays.items()}


def _unpack(packed: _Packed) -> dict[str, Any]:
    return {
        name: np.frombuffer(data, np.int32).reshape(shape).astype(np.int64)
        for name, (shape, data) in packed.items()
    }
