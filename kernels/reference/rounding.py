"""The reference of `rounding`."""

import torch

DROPPED_BITS = {torch.bfloat16: 2**16 - 1, torch.float16: 2**13 - 1}  # of an fp32's significand
MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)  # Chris Wellons' lowbias32, as int32
_AT_ONCE = 2**18  # so that the temporaries stay in the cache


def dithered(x: torch.Tensor, seeds: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    noise, dropped = seeds, DROPPED_BITS[dtype]
    for shift, multiplier in zip((16, 15, 16), (*MULTIPLIERS, 1), strict=True):
        noise = (noise ^ ((noise >> shift) & ((1 << 32 - shift) - 1))) * multiplier
    bits = (x.view(torch.int32) + (noise & dropped)) & ~dropped
    return torch.where(x.isnan(), x, bits.view(torch.float32)).to(dtype)


def round_dithered(x: torch.Tensor, first_index: int, dtype: torch.dtype) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    for start in range(0, x.numel(), _AT_ONCE):
        values = x.view(-1)[start : start + _AT_ONCE]
        indices = torch.arange(len(values), device=x.device) + (first_index + start)
        out.view(-1)[start : start + _AT_ONCE] = dithered(values, indices.int(), dtype)
    return out
