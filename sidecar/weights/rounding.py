"""Brings a trainer's values to the engine's dtype without losing its update.

An optimizer step is far smaller than the spacing of bf16 values, and weights start on that grid.
Rounding to nearest would undo most of the step, so we round up or down at random, with a mean
error of zero. The noise depends only on an element's place in the model: the same weights give the
same bits, whether they come fused or in parts, and in whichever process they are rounded.
"""

import math
import re
import zlib

import torch

from sidecar.kernels.reference import rounding as reference
from sidecar.models.layout import Layout

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
# Autocast casts what goes into a product. transformers' product for experts is not among those.
_OUTSIDE_AUTOCAST = re.compile(
    r"(norm[\w.]*|(\bln_|embed|\bwte|\bwpe)\w*)\.(weight|bias)$|\.experts\.", re.I
)


class Rounding:
    """`trainer_dtype` is the engine's argument: what the trainer computes in, if the user said."""

    def __init__(self, layout: Layout, dtype: torch.dtype, trainer_dtype: str | None) -> None:
        self.dtype, self.trainer_dtype = dtype, trainer_dtype
        self._tied = {*layout.aliases.values()}  # a tied embedding is rounded as the head is
        self._first_indices: dict[str, int] = {}  # of the tensors that are held in 16 bits
        index = 0
        for parameter in layout.parameters:
            if dtype in SIXTEEN_BITS and not parameter.is_fp32:
                self._first_indices[parameter.name] = index
                for part, shape in parameter.parts.items():
                    self._first_indices[part] = index
                    index += math.prod(shape)
        for alias, name in layout.aliases.items():
            if name in self._first_indices:
                self._first_indices[alias] = self._first_indices[name]

    def unbiased(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """For the values that the trainer's forward pass computes with."""
        index = self._first_indices.get(name)
        return tensor if index is None else _dithered(tensor, index, self.dtype)

    def of_bare(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor that came without its module. Writing it rounds what is left to nearest."""
        is_computed_with = tensor.itemsize == 2 or self.trainer_dtype == "float32"
        if self.trainer_dtype == "autocast" and name not in self._tied:
            is_computed_with |= bool(_OUTSIDE_AUTOCAST.search(name))
        return self.unbiased(name, tensor) if is_computed_with else tensor

    def is_in_doubt(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether a bare tensor may be what the trainer computes with, or only its master copy."""
        return not self.trainer_dtype and tensor.itemsize > 2 and name in self._first_indices


def unbiased_factor(name: str, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For a LoRA factor, which has no place in the model's layout. `name` stands for one."""
    return _dithered(factor, zlib.crc32(name.encode()), dtype).to(dtype)


def _dithered(tensor: torch.Tensor, first_index: int, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype in (dtype, torch.bfloat16) or dtype not in SIXTEEN_BITS:
        return tensor
    round_dithered = reference.round_dithered
    if tensor.is_cuda:
        from sidecar.kernels.rounding import round_dithered
    return round_dithered(tensor.float().contiguous(), first_index, dtype)
