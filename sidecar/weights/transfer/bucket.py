"""SGLang's flattened bucket: many tensors end to end in one, with a table of contents."""

from collections.abc import Mapping
from typing import Any

import torch

from sidecar.errors import WeightUpdateError

FLATTENED = "flattened_bucket"  # its load_format


def parse_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise WeightUpdateError(f"{dtype!r:.40} is not a dtype")
    return found


def unflatten(bucket: Any) -> list[tuple[str, torch.Tensor]]:
    """`bucket` and its entries may be dicts or objects. A list has one bucket for each rank."""
    if isinstance(bucket, list | tuple) and len(bucket) == 1:
        (bucket,) = bucket
    elif isinstance(bucket, list) and not bucket:
        return []
    if isinstance(bucket, str | bytes):
        raise WeightUpdateError("a serialized bucket is never unpickled; pass the bucket itself")
    flat, entries = _field(bucket, "flattened_tensor"), _field(bucket, "metadata")
    if not (
        isinstance(flat, torch.Tensor) and flat.ndim == 1 and isinstance(entries, list | tuple)
    ):
        raise WeightUpdateError("a bucket needs a 1-D flattened_tensor and a list as metadata")
    tensors = []
    for entry in entries:
        name, start, end = (_field(entry, key) for key in ("name", "start_idx", "end_idx"))
        dtype, shape = parse_dtype(_field(entry, "dtype")), _field(entry, "shape")
        try:
            if not 0 <= start <= end <= len(flat):
                raise ValueError(f"the bucket has {len(flat)} elements")
            tensors.append((name, reinterpret(flat[start:end], dtype).view(tuple(shape))))
        except (RuntimeError, TypeError, ValueError) as problem:
            raise WeightUpdateError(
                f"{name} is not a {dtype} tensor of shape {shape} at [{start}:{end}]: {problem}"
            ) from None
    return tensors


def reinterpret(span: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if span.dtype not in (dtype, torch.uint8):
        raise ValueError(f"the bucket holds {span.dtype}, not bytes")
    is_aligned = span.storage_offset() * span.itemsize % dtype.itemsize == 0
    return (span if is_aligned else span.clone()).view(dtype)


def _field(record: Any, key: str) -> Any:
    value = record.get(key) if isinstance(record, Mapping) else getattr(record, key, None)
    if value is None:
        raise WeightUpdateError(f"a flattened bucket needs {key}, and {record!r:.60} has none")
    return value
