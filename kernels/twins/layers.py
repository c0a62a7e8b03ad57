"""Twins of `norm`, `linear`, `activation` and `rope`."""

import torch
from torch.nn import functional


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    return _rms_norm(residual.add_(_summed(x)), weight, eps).to(weight.dtype)


def project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return functional.linear(x, weight, bias)[None]


def gate(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return silu_and_mul(functional.linear(x, weight, bias))


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return functional.silu(gate).mul_(up).to(gate_up.dtype)


def rope_and_store(
    qkv: torch.Tensor,
    kv: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    rope: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    _, _, kv_heads, page_size, dim = kv.shape
    heads = _summed(qkv).unflatten(1, (-1, dim))
    qk = heads[:, :-kv_heads].float()
    if q_norm is not None and k_norm is not None:
        weights = [q_norm.expand(qk.shape[1] - kv_heads, dim), k_norm.expand(kv_heads, dim)]
        qk = _rms_norm(qk, torch.cat(weights), eps)
    cos, sin = rope[positions, None].float().chunk(2, dim=2)
    low, high = qk.chunk(2, dim=2)
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(kv.dtype)
    pages, offsets = slots // page_size, slots % page_size
    kv[0, pages, :, offsets] = qk[:, -kv_heads:]
    kv[1, pages, :, offsets] = heads[:, -kv_heads:].to(kv.dtype)
    return qk[:, :-kv_heads].contiguous()


def _summed(parts: torch.Tensor) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).mul_(weight)
