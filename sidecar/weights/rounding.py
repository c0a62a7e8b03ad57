"""Brings a trainer's values to the engine's dtype without losing its update.

An optimizer step is far smaller than the spacing of bf16 values, and weights start on that grid.
Rounding to nearest would undo most of the step, so we round up or down at random, with a mean
error of zero. The noise depends only on an element's place in the model: the same weights give the
same bits, whether they come fused or in parts, and in whichever process they are rounded.
"""

import re
import zlib
from typing import NamedTuple

import torch

from sidecar.kernels.reference import rounding as reference
from sidecar.models.layout import Layout

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
# Autocast casts what goes into a product. transformers' product for experts is not among those.
_OUTSIDE_AUTOCAST = re.compile(
    r"(norm[\w.]*|(\bln_|embed|\bwte|\bwpe)\w*)\.(weight|bias)$|\.experts\.", re.I
)


class Rounding(NamedTuple):
    """Rounds one model's tensors to the engine's dtype, as its kind of trainer requires."""

    layout: Layout
    dtype: torch.dtype
    trainer_dtype: str | None  # the engine's argument: what the trainer computes in

    def unbiased(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Round values that the trainer's forward pass computes with."""
        offset = self.layout.offsets.get(name)
        return tensor if offset is None else _dithered(tensor, offset, self.dtype)

    def of_bare(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Round a tensor that came without its module. The write rounds the rest to nearest."""
        is_computed_with = tensor.itemsize == 2 or self.trainer_dtype == "float32"
        # A tied embedding is rounded as the head is.
        if self.trainer_dtype == "autocast" and name not in self.layout.aliases.values():
            is_computed_with |= bool(_OUTSIDE_AUTOCAST.search(name))
        return self.unbiased(name, tensor) if is_computed_with else tensor

    def is_ambiguous(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether a bare tensor may be what the trainer computes with, or only its master copy."""
        is_narrowed = self.dtype in SIXTEEN_BITS and tensor.itemsize > 2
        return is_narrowed and not self.trainer_dtype and name in self.layout.offsets


def unbiased_factor(name: str, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round a LoRA factor. It has no offset in the layout, so a hash of `name` stands in."""
    return _dithered(factor, zlib.crc32(name.encode()), dtype).to(dtype)


def _dithered(tensor: torch.Tensor, first_index: int, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype in (dtype, torch.bfloat16) or dtype not in SIXTEEN_BITS:
        return tensor
    round_dithered = reference.round_dithered
    if tensor.is_cuda:
        from sidecar.kernels.rounding import round_dithered
    return round_dithered(tensor.float().contiguous(), first_index, dtype)
