"""Weights and KV in 8 or 4 bits, by formula, for transformers to compute with."""

import copy

import torch
import transformers


def round_rows(x, form):
    """The formula of each form, in float64."""
    x = x.double()
    if form == "int4":
        groups = x.unflatten(-1, (-1, 32))
        low = groups.amin(-1, keepdim=True)
        low = (low - low.abs() / 128).bfloat16().double()
        step = ((groups.amax(-1, keepdim=True) - low) / 15 * 129 / 128).bfloat16().double()
        return (((groups - low) / step).round() * step + low).flatten(-2).float()
    scale = x.abs().amax(-1, keepdim=True) / (448 if form == "fp8" else 127)
    steps = (x / scale).to(torch.float8_e4m3fn).double() if form == "fp8" else (x / scale).round()
    return (steps * scale).float()


class RoundingCache(transformers.DynamicCache):
    """Keeps as many bits of each value as the format does, with no limit to the exponent."""

    def __init__(self, kind):
        super().__init__()
        self.steps = 2 ** (int(kind[-1]) + 1)

    def update(self, keys, values, *more, **named):
        parts = (torch.frexp(each) for each in (keys, values))
        rounded = (torch.ldexp((m * self.steps).round() / self.steps, e) for m, e in parts)
        return super().update(*rounded, *more, **named)


def is_explained_by_rounding(replies, tiny, kind="fp8_e4m3"):
    """Whether most of the gap goes away when transformers rounds its KV as well."""
    rounding = copy.copy(tiny)
    rounding.logits = torch.no_grad()(
        lambda ids: tiny.model(torch.tensor([ids]), None, None, RoundingCache(kind)).logits[0]
    )
    left, whole = (torch.cat([*map(each.gaps, replies)]).mean() for each in (rounding, tiny))
    return left < 0.25 * whole
