"""A batch on its way from rank 0 to the others. They get its integers, and no requests."""

from typing import Any

import numpy as np

from sidecar.scheduler.batch import Batch, DecodeBatch, PrefillBatch

_Packed = dict[str, tuple[tuple[int, ...], bytes]]


def pack_batch(batch: Batch) -> tuple[_Packed, _Packed]:
    names = ["query_lens", "kv_lens", "page_table", "req_slots"]
    is_decode = isinstance(batch, DecodeBatch)
    names += ["group_sizes", "shared_lens"] if is_decode else ["token_ids", "page_copies"]
    return _pack({name: getattr(batch, name) for name in names}), _pack(batch.facts)


def unpack_batch(arrays: _Packed, facts: _Packed) -> Batch:
    fields = _unpack(arrays)
    fields.update(samplers=[], owners=[], facts=_unpack(facts))
    if "group_sizes" in fields:
        return DecodeBatch(**fields)
    fields["page_copies"] = fields["page_copies"].tolist()
    return PrefillBatch(**fields, sampler_rows=np.zeros(0, int), scored_spans=[], embedded_spans=[])


def _pack(arrays: dict[str, Any]) -> _Packed:
    return {k: (np.shape(each), np.asarray(each, np.int32).tobytes()) for k, each in arrays.items()}


def _unpack(packed: _Packed) -> dict[str, Any]:
    return {
        name: np.frombuffer(data, np.int32).reshape(shape).astype(np.int64)
        for name, (shape, data) in packed.items()
    }
