"""References of `norm`, `linear`, `activation`, `rope`, `latent`, `experts` and `adapters`."""

from collections.abc import Callable

import torch
from torch.nn import functional

from sidecar.kernels.cache import LayerCache
from sidecar.kernels.matrix import Matrix, dequantize, largest, quantize
from sidecar.kernels.reference.rounding import dithered
from sidecar.kernels.routing import NO_ADAPTER, Factors, Mixture


def add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    offset: float = 0.0,
    before: torch.Tensor | None = None,
    storage: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    x = _summed(x) if before is None else _rms_norm(_summed(x).float(), before, eps, offset)
    total = residual + x
    return _rms_norm(total, weight, eps, offset).to(weight.dtype), total


def project(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    weight, bias, scales, scheme, order, master = matrix
    if scheme is None or scales is None:
        return functional.linear(x, weight, bias)[None]
    if master is not None:  # the gradients pass straight through
        plain = functional.linear(x, master, bias)
        with torch.no_grad():
            out = project(x, matrix._replace(master=None))
        return out + (plain - plain.detach())
    inputs = dequantize(*quantize(x, scheme), scheme) if scheme.quantizes_inputs else x.float()
    out = inputs @ dequantize(weight, scales, scheme, order).T
    return (out if bias is None else out + bias).to(x.dtype)[None]


def linear(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.mm(x, weight.T, out=out)


def gate(x: torch.Tensor, matrix: Matrix, activation: str) -> torch.Tensor:
    return activate(project(x, matrix), activation, x.dtype)


def activate(gate_up: torch.Tensor, activation: str, dtype: torch.dtype) -> torch.Tensor:
    if activation == "relu2":
        return _summed(gate_up).float().relu().square().to(dtype)
    gate, up = _summed(gate_up).float().chunk(2, dim=1)
    is_silu = activation == "silu"
    gate = functional.silu(gate) if is_silu else functional.gelu(gate, approximate="tanh")
    return gate.mul_(up).to(dtype)


def gate_heads(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return (x * gate.sum(0, dtype=torch.float32).sigmoid()).to(x.dtype)


def clamped_swiglu(gate_up: torch.Tensor, slope: float, limit: float) -> torch.Tensor:
    gate, up = gate_up.float().unflatten(1, (-1, 2)).unbind(2)
    gate = gate.clamp(max=limit)
    return ((up.clamp(-limit, limit) + 1) * gate * (slope * gate).sigmoid()).to(gate_up.dtype)


def router_logits(x: torch.Tensor, mixture: Mixture) -> torch.Tensor:
    logits = x.to(mixture.router.dtype) @ mixture.router.T
    return (logits if mixture.router_bias is None else logits + mixture.router_bias).float()


def router_shares(x: torch.Tensor, mixture: Mixture) -> torch.Tensor:
    logits = router_logits(x, mixture)
    return logits.sigmoid() if mixture.routing.is_sigmoid else logits.softmax(1)


def choose_experts(shares: torch.Tensor, mixture: Mixture) -> torch.Tensor:
    routing = mixture.routing
    scores = shares.detach() if mixture.bias is None else shares.detach() + mixture.bias
    if routing.kept_groups < routing.groups:
        scores = scores.unflatten(1, (routing.groups, -1))
        best = scores.topk(1 + routing.is_sigmoid).values.sum(2)
        places = best.argsort(descending=True, stable=True).argsort()[..., None]
        scores = scores.masked_fill(places >= routing.kept_groups, -torch.inf).flatten(1)
    return scores.argsort(descending=True, stable=True)[:, : routing.choices]


def route_weights(shares: torch.Tensor, chosen: torch.Tensor, mixture: Mixture) -> torch.Tensor:
    weights, routing = shares.gather(1, chosen), mixture.routing
    if routing.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + routing.epsilon * routing.is_sigmoid)
    weights = weights * routing.scale
    scales = mixture.expert_scales  # in fp32, in which their gradients are then summed
    return weights if scales is None else weights * scales.float()[chosen]


def mix_experts(
    x: torch.Tensor,
    mixture: Mixture,
    slots: torch.Tensor,
    record: torch.Tensor | None,
    routed: torch.Tensor | None = None,
) -> torch.Tensor:
    shares = router_shares(x if routed is None else routed, mixture)
    chosen = choose_experts(shares, mixture)
    weights, chosen = route_weights(shares, chosen, mixture).T, chosen.T
    if record is not None:
        record[slots] = chosen.T.to(record.dtype)
    out = x.new_empty(len(chosen), *x.shape)
    for expert in chosen.unique().tolist():
        pairs = (chosen == expert).nonzero(as_tuple=True)
        gate_up, down = (_expert(x, expert, mixture) for x in (mixture.gate_up, mixture.down))
        if mixture.clamp:
            inner = clamped_swiglu(project(x[pairs[1]], gate_up)[0], *mixture.clamp)
        else:
            inner = gate(x[pairs[1]], gate_up, mixture.activation)
        outer = project(inner, down)[0]
        out[pairs] = (outer * weights[pairs][:, None]).to(x.dtype)
    return out


def add_adapters(
    parts: torch.Tensor, x: torch.Tensor, factors: Factors, tiles: torch.Tensor
) -> None:
    for slot in {*tiles[:, 0].tolist()} - {NO_ADAPTER}:
        tokens = tiles[tiles[:, 0] == slot, 1:]
        tokens = tokens[tokens >= 0]
        lows = (x[tokens] @ factors.down[slot].T).chunk(len(factors.widths), dim=1)
        pairs = zip(lows, factors.up[slot].split(factors.widths), strict=True)
        term, base = torch.cat([low @ up.T for low, up in pairs], dim=1), parts[:, tokens].sum(0)
        total = (base.to(factors.sum_dtype).float() + term).to(factors.sum_dtype)
        if total.itemsize > parts.itemsize:
            total = dithered(total, total.view(torch.int32), parts.dtype)
        parts[0, tokens], parts[1:, tokens] = total.to(parts.dtype), 0


def latent_attention(
    attend: Callable[[torch.Tensor, LayerCache], torch.Tensor],
    plain: torch.Tensor,
    turned: torch.Tensor,
    up: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    keys, values = up.split([plain.shape[2], up.shape[1] - plain.shape[2]], dim=1)
    q = torch.cat([torch.einsum("thd,hdr->thr", plain, keys), turned], dim=2)
    return torch.einsum("thr,hdr->thd", attend(q, cache), values)


def rope_and_store(
    qkv: torch.Tensor,
    cache: LayerCache,
    positions: torch.Tensor,
    slots: torch.Tensor | None,
    rope: torch.Tensor,
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    norms_values: bool = False,
) -> torch.Tensor:
    kv = cache.kv
    _, _, kv_heads, page_size, dim = kv.shape
    heads = _summed(qkv).unflatten(1, (-1, dim))
    if slots is None:
        q = heads.float() if q_norm is None else _rms_norm(heads.float(), q_norm, eps, offset)
        return _turned(q, rope[positions]).to(rope.dtype)
    slots = cache.locate(slots, page_size)
    qk, v = heads[:, :-kv_heads].float(), heads[:, -kv_heads:]
    if q_norm is not None and k_norm is not None:
        weights = [q_norm.expand(qk.shape[1] - kv_heads, dim), k_norm.expand(kv_heads, dim)]
        qk = _rms_norm(qk, torch.cat(weights), eps, offset)
    if norms_values:
        v = functional.rms_norm(v.float(), (dim,), eps=eps)
    qk = _turned(qk, rope[positions])
    for index, values in enumerate([qk[:, -kv_heads:], v]):
        if cache.scales is not None:
            limit = largest(kv.dtype)
            values = (values.float() / cache.scales[index]).clamp(-limit, limit)
        kv[index, slots // page_size, :, slots % page_size] = values.to(kv.dtype)
    return qk[:, :-kv_heads].to(rope.dtype).contiguous()


def _turned(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    turned = angles.shape[1] // 2
    cos, sin = angles[:, None].float().split([turned, turned], dim=2)
    low, high, rest = heads.split([turned, turned, heads.shape[2] - 2 * turned], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)


def _expert(matrix: Matrix, expert: int, mixture: Mixture) -> Matrix:
    stacked = matrix.bias, matrix.scales, matrix.order, matrix.master
    bias, scales, *rest = (None if each is None else each[expert] for each in stacked)
    values, is_transposed = matrix.values[expert], mixture.clamp and not matrix.scheme
    return Matrix(values.T if is_transposed else values, bias, scales, matrix.scheme, *rest)


def _summed(parts: torch.Tensor) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0, dtype=torch.float32)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float) -> torch.Tensor:
    weight = weight.float() + offset if offset else weight
    return (x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).mul_(weight)
