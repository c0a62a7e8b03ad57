"""Brings a trainer's values to the engine's dtype without losing its update.

An optimizer step is far smaller than the spacing of bf16 values, and weights start on that grid.
Rounding to nearest would undo most of the step, so we round up or down at random, with a mean
error of zero. The noise depends only on an element's place in the model: the same weights give the
same bits, whether they come fused or in parts, and in whichever process they are rounded.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from sidecar.kernels.reference import rounding as reference
from sidecar.models.layout import Layout

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_OWN_COPY_BYTES = 2**24  # from here on, a launch costs less than a batched copy's lower bandwidth
# Autocast casts what goes into a product. transformers' product for experts is not among those.
_OUTSIDE_AUTOCAST = re.compile(
    r"(norm[\w.]*|(\bln_|embed|\bwte|\bwpe)\w*)\.(weight|bias)$|\.experts\.", re.I
)


class Rounding(NamedTuple):
    """Rounds one model's tensors to the engine's dtype, as its kind of trainer requires."""

    layout: Layout
    dtype: torch.dtype
    trainer_dtype: str | None  # the engine's argument: what the trainer computes in
    nearest: Collection[str] = ()  # the tensors that the trainer itself casts to `dtype`

    def unbiased(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Round values that the trainer's forward pass computes with."""
        return _dithered(tensor, self.layout.offsets.get(name), self.dtype)

    def of_bare(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Round a tensor that came without its module. The write rounds the rest to nearest."""
        return _dithered(tensor, self.first_index(name, tensor), self.dtype)

    def first_index(self, name: str, tensor: torch.Tensor) -> int | None:
        """Where a bare tensor's noise starts, or None if it is to be rounded to nearest."""
        is_computed_with = tensor.itemsize == 2 or self.trainer_dtype == "float32"
        # A tied embedding is rounded as the head is.
        if self.trainer_dtype == "autocast" and name not in self.layout.aliases.values():
            is_computed_with |= bool(_OUTSIDE_AUTOCAST.search(name))
        is_dithered = is_computed_with and name not in self.nearest
        return self.layout.offsets.get(name) if is_dithered else None

    def is_ambiguous(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether a bare tensor may be what the trainer computes with, or only its master copy."""
        is_narrowed = self.dtype in SIXTEEN_BITS and tensor.itemsize > 2
        return is_narrowed and not self.trainer_dtype and name in self.layout.offsets


def unbiased_factors(
    factors: Iterable[tuple[str, torch.Tensor, torch.dtype]],
) -> list[torch.Tensor]:
    """Round LoRA factors. They have no offset in the layout, so a hash of each name stands in."""
    copies = [
        (each if each.dtype == dtype else each.new_empty(each.shape, dtype=dtype), each, name)
        for name, each, dtype in factors
    ]
    copy_rounded((out, x, zlib.crc32(name.encode())) for out, x, name in copies if out is not x)
    return [out for out, _, _ in copies]


def copy_rounded(copies: Iterable[tuple[torch.Tensor, torch.Tensor, int | None]]) -> None:
    """Round each `(out, x, first_index)` into its contiguous `out`, in few launches."""
    batches = defaultdict[tuple[object, ...], list[Any]](list)
    for out, x, first_index in copies:
        is_dithered = first_index is not None and _loses_bits(x.dtype, out.dtype)
        if is_dithered and not (_suits_the_kernel(x) and x.device == out.device):
            out.copy_(_dithered(x, first_index, out.dtype))
        elif not is_dithered and x.nbytes >= _OWN_COPY_BYTES:
            out.copy_(x)
        else:
            batches[is_dithered, out.dtype, x.dtype, x.device].append((out, x, first_index))
    for (is_batch_dithered, *_), batch in batches.items():
        if is_batch_dithered:
            from sidecar.kernels.rounding import round_dithered

            round_dithered(batch)
        else:
            torch._foreach_copy_([each[0] for each in batch], [each[1] for each in batch])


def _loses_bits(given: torch.dtype, dtype: torch.dtype) -> bool:
    return dtype in SIXTEEN_BITS and given not in (dtype, torch.bfloat16)


def _suits_the_kernel(x: torch.Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.float32 and x.is_contiguous()


def _dithered(tensor: torch.Tensor, first_index: int | None, dtype: torch.dtype) -> torch.Tensor:
    if first_index is None or not _loses_bits(tensor.dtype, dtype):
        return tensor
    if not _suits_the_kernel(x := tensor.float().contiguous()):
        return reference.round_dithered(x, first_index, dtype)
    copy_rounded([(out := x.new_empty(x.shape, dtype=dtype), x, first_index)])
    return out
