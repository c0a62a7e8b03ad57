"""The twin of `rounding`."""

import torch

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32's significand
MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)  # Chris Wellons' lowbias32, as int32
_AT_ONCE = 2**18  # so that the temporaries stay in the cache


def round_dithered(x: torch.Tensor, first_index: int, dtype: torch.dtype) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    dropped = (1 << DROPPED_BITS[dtype]) - 1
    for values, rounded in zip(
        x.view(-1).split(_AT_ONCE), out.view(-1).split(_AT_ONCE), strict=True
    ):
        noise = torch.arange(first_index, first_index + len(values), device=x.device).int()
        first_index += len(values)
        for shift, multiplier in zip((16, 15, 16), (*MULTIPLIERS, 1), strict=True):
            noise ^= (noise >> shift) & ((1 << 32 - shift) - 1)
            noise *= multiplier
        bits = (values.view(torch.int32) + (noise & dropped)) & ~dropped
        rounded.copy_(torch.where(values.isnan(), values, bits.view(torch.float32)))
    return out
