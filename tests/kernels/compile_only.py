"""Compile the kernels for a GPU, on a machine without one, and hold them to its shared memory.

    python -m tests.kernels.compile_only 86 [all]

Without `all`, it takes only a few launches of each kernel, among them the largest. It replaces
Triton's driver, so it runs in a process of its own.
"""

import itertools
import re
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sidecar.kernels import chip
from sidecar.kernels.cache import DeltaWeights, LayerCache, ScanWeights, StateCache
from sidecar.kernels.chains import Chains, Ngrams, Spans
from sidecar.kernels.fetch import fetch
from sidecar.kernels.gradients.ops import gradient_ops
from sidecar.kernels.gradients.scoring import Score
from sidecar.kernels.linear import invariant_gate_with_halves
from sidecar.kernels.matrix import Matrix, Scheme
from sidecar.kernels.ops import triton_ops
from sidecar.kernels.rounding import round_dithered
from sidecar.kernels.routing import Factors, Mixture, Routing, plan_adapters
from sidecar.kernels.sampling_state import SamplingState
from sidecar.kv_cache.layout import delta_cache
from sidecar.runner.attention.triton_backend import BatchInvariantAttention, TritonAttention
from sidecar.scheduler.batch import Batch
from sidecar.training.prefix_tree import pack
from tests.kernels.matrices import PUBLISHED_SCHEMES, SCHEMES
from tests.kernels.trees import attend_over

CARDS = {
    75: chip.Chip(75, 40, 64),  # T4
    80: chip.Chip(80, 108, 163),  # A100
    86: chip.Chip(86, 72, 99),  # A10
    89: chip.Chip(89, 142, 99),  # L40S
    90: chip.Chip(90, 132, 227),  # H100
    100: chip.Chip(100, 148, 227),  # B200
    120: chip.Chip(120, 170, 99),  # RTX 5090
}
HALF, FULL, FP8 = torch.float16, torch.float32, torch.float8_e4m3fn
WIDTH = 1024
INTS, FLOATS = torch.zeros(4, 6, dtype=torch.int32), torch.zeros(4, WIDTH)
ALL_SCHEMES = SCHEMES | PUBLISHED_SCHEMES | {"int4-wide": Scheme(torch.uint8, group=256)}


def matrix(dtype, scheme, *shape):
    if scheme is None:
        return Matrix(torch.empty(shape, dtype=dtype))
    values, scales = (scheme := ALL_SCHEMES[scheme]).shapes(shape)
    scales = torch.empty(scales, dtype=scheme.scales_dtype(dtype))
    order = INTS.new_zeros(*shape[:-2], shape[-1]) if scheme.is_reordered else None
    return Matrix(torch.empty(values, dtype=scheme.storage), None, scales, scheme, order)


def products(dtype, scheme, rows, batch_invariant):
    ops, x = triton_ops(batch_invariant), torch.zeros(rows, WIDTH, dtype=dtype)
    ops.gate(x, matrix(dtype, scheme, 6144, WIDTH), "silu")
    ops.project(x, matrix(dtype, scheme, WIDTH, WIDTH)._replace(bias=x[0]))


def large_products(dtype):
    x, weight = torch.zeros(4096, WIDTH, dtype=dtype), matrix(dtype, None, 8192, WIDTH)
    for activation in ("silu", "relu2"):
        invariant_gate_with_halves(x, weight._replace(bias=x), activation)


def experts(dtype, scheme, rows, batch_invariant):
    x = torch.zeros(rows, WIDTH, dtype=dtype)
    matrices = (matrix(dtype, scheme, 8, outputs, WIDTH) for outputs in (2 * WIDTH, WIDTH))
    mixture = Mixture(x.new_zeros(8, WIDTH), *matrices, Routing(2, True), "gelu")
    triton_ops(batch_invariant).mix_experts(x, mixture, INTS, INTS.short())


def gpt_oss(dtype, rows, scheme=None):
    x = torch.zeros(rows, WIDTH, dtype=dtype)
    matrices = (Matrix(x.new_empty(8, WIDTH, size), x) for size in (2 * WIDTH, WIDTH))
    if scheme:
        packed = (matrix(dtype, scheme, 8, size, WIDTH) for size in (2 * WIDTH, WIDTH))
        matrices = (each._replace(bias=x) for each in packed)
    mixture = Mixture(x.new_zeros(8, WIDTH), *matrices, Routing(2, True), "", clamp=(1.7, 7.0))
    triton_ops().mix_experts(x, mixture, INTS, None)


def adapters(dtype, rank, rows):
    x = torch.zeros(rows, WIDTH, dtype=dtype)
    factors = Factors(x.new_zeros(1, rank, WIDTH), x.new_zeros(1, WIDTH, rank), (WIDTH,), x.dtype)
    tiles = torch.from_numpy(plan_adapters(np.zeros(rows, int), rows, 1))
    triton_ops().add_adapters(x[None], x, factors, tiles)


def attention(dtype, kv_dtype, dim, group, kind, **options):
    spec = SimpleNamespace(num_heads=2 * group, num_kv_heads=2, head_dim=dim)
    q, one = torch.zeros(1, 2 * group, dim, dtype=dtype), np.ones(1, int)
    scales = FLOATS if kv_dtype.itemsize == 1 else None
    options["page_map"] = INTS if options.get("window") else None
    cache = LayerCache(torch.zeros(2, 1, 2, 16, dim, dtype=kv_dtype), scales=scales)._replace(
        **options
    )
    decode = Batch(one, one, one[None], group_sizes=one, shared_lens=0 * one)
    prefill = Batch(one, one, one[None], token_ids=one)
    ahead = Batch(one, one, one[None], token_ids=one, extras={"last_keys": np.zeros((2, 1), int)})
    counts = np.array([1, 2**14])
    mixed = Batch(counts, counts, counts[:, None], token_ids=one.repeat(counts[1]))
    mixed.group_sizes, mixed.shared_lens = one, 0 * one
    batches = {"invariant": [decode, prefill], "prefill": [prefill], "image": [ahead]}
    batches["mixed"] = [mixed]
    backend = BatchInvariantAttention if kind == "invariant" else TritonAttention
    for batch in batches.get(kind, [decode]):
        plan = backend(spec, dtype, kv_dtype, q.device).plan(batch, None)
        inputs = {name: torch.from_numpy(each).int() for name, each in plan.arrays.items()}
        plan.attend(inputs | {"positions": INTS}, q, cache)


def the_rest(dtype):
    ops, x, parts = triton_ops(), FLOATS.to(dtype), torch.zeros(2, 4, WIDTH)
    fetch(INTS, INTS, 4)
    round_dithered([(FLOATS.to(HALF if dtype == FULL else dtype), FLOATS, 0)])
    ops.add_rms_norm(parts, FLOATS, x, 1e-6, 1.0, x, torch.int8)
    q, logits = x.new_zeros(4, 4, 128), x.new_zeros(4, 151_936)
    for kv_dtype, scales in ((dtype, None), (FP8, FLOATS)):
        cache = LayerCache(torch.zeros(2, 1, 2, 16, 128, dtype=kv_dtype), scales=scales)
        ops.rope_and_store(parts, cache, INTS, INTS, q[0], q, q, 1e-6)
    ops.rope_and_store(parts, cache._replace(page_map=INTS), INTS, INTS, q[0])
    state = SamplingState(FLOATS, INTS.long(), INTS, FLOATS, INTS.byte(), INTS)
    ops.sample(logits, INTS, INTS, state, FLOATS)
    ops.nucleus(logits, INTS, INTS, state)
    ops.score(logits, FLOATS, INTS.long())
    ops.rescore(logits, INTS, state, FLOATS)
    ops.distill(logits, logits, FLOATS, 0.8)
    chains, spans = Chains(INTS, INTS), Spans(*[INTS] * 5)
    ops.place_rows(chains, spans, INTS, (INTS, INTS, INTS))
    ops.accept(chains, spans, FLOATS, INTS)
    ops.index_ngrams(INTS, INTS, INTS.long())
    ops.draft_ngrams(chains, spans, Ngrams(INTS, INTS.long(), INTS), 151_936)


def training_pass(dtype, dim, group, **options):
    """Forward and backward through one layer's kernels, and the head's."""
    ops = gradient_ops()
    x, norm = (torch.zeros(size, dtype=dtype).requires_grad_() for size in ((4, WIDTH), WIDTH))
    x, _ = ops.add_rms_norm(x[None], FLOATS, norm, 1e-6, 0.0, norm if options else None)
    inner = ops.gate(x, matrix(dtype, None, 2 * WIDTH, WIDTH), "gelu" if options else "silu")
    qkv = ops.project(inner, matrix(dtype, None, (2 * group + 4) * dim, WIDTH))
    cache = LayerCache(torch.zeros(2, 4, 2, 1, dim, dtype=dtype), **options)
    q = ops.rope_and_store(qkv, cache, INTS, INTS, x[:, :dim], norm[:dim], norm[:dim], 1e-6, 0.0)
    logits = attend_over(pack([np.arange(4)]), q, cache).flatten(1)
    sum(Score.apply(logits, INTS[:, 0].long(), 0.7, True)).sum().backward()


def gemma4(dtype):
    """A full layer's heads, with keys of its own and then without, forward and backward."""
    ops, x = gradient_ops(), torch.zeros(1, 4, 16 * 512, dtype=dtype, requires_grad=True)
    cache, norm = LayerCache(x.new_zeros(2, 4, 1, 1, 512)), x.new_zeros(512)
    qkv, rope = x.new_zeros(1, 4, 18 * 512, requires_grad=True), x.new_zeros(4, 512)
    q = ops.rope_and_store(qkv, cache, INTS, INTS, rope, norm, norm, 1e-6, 0.0, True)
    q = q + ops.rope_and_store(x, cache, INTS, None, rope[:, :0], norm, None, 1e-6)
    attend_over(pack([np.arange(4)]), q, cache).sum().backward()


def squared_relu(dtype, scheme, rows, batch_invariant):
    """Its experts also have scales, and a router of sigmoids without a bias."""
    ops, x = triton_ops(batch_invariant), torch.zeros(rows, WIDTH, dtype=dtype)
    ops.gate(x, matrix(dtype, scheme, 6144, WIDTH), "relu2")
    stacked, routing = matrix(dtype, scheme, 6, WIDTH, WIDTH), Routing(2, True, True, epsilon=1e-6)
    mixture = Mixture(x.new_zeros(6, WIDTH), stacked, stacked, routing, "relu2", expert_scales=x[0])
    ops.mix_experts(x, mixture, INTS, None)


def recurrence(dtype, dim):
    ops, x = triton_ops(), torch.zeros(4, 8 * dim + 8, dtype=dtype)
    weights = DeltaWeights(x.new_zeros(8 * dim, 1, 4), FLOATS, FLOATS)
    rings = x.new_zeros(1, 19, delta_cache(2, 4, dim, dim, 19).width)
    for rows in (INTS, INTS[:1]):  # decode, and a prefill
        out = ops.delta_rule(x, weights, StateCache(torch.zeros(1, 4, dim, dim), rings), rows)
    ops.gated_norm(out, x, x, 1e-6)
    ops.gate_heads(out, out[None])
    wide = torch.zeros(4, 8192)
    ops.gated_group_norm(wide, x, x, 1, 1e-6, dtype != FULL)
    ops.convolve(x, weights.convolution, x[0], x[None], INTS)
    x, weights = x.new_zeros(4, 4 * 64 + 2 * dim + 4), ScanWeights(x, x, x, 0.0, torch.inf)
    ops.scan(x, weights, StateCache(torch.zeros(1, 4, dim, 64), x[None]), INTS)


def deepseek(dtype):
    x, up = torch.zeros(4, 32, 192, dtype=dtype), torch.zeros(32, 256, 512, dtype=dtype)
    cache = LayerCache(x.new_zeros(1, 1, 1, 16, 576), latent_dim=512)
    triton_ops().latent_attention(lambda q, _: q[..., :512], x[..., :128], x[..., 128:], up, cache)
    for kind in ("prefill", "decode", "invariant"):
        attention(dtype, dtype, 512, 16, kind, **cache._asdict())
    matrices = (matrix(dtype, None, 256, outputs, 64) for outputs in (128, 64))
    routing = Routing(8, True, True, 2.5, 8, 4)
    mixture = Mixture(torch.zeros(256, 64), *matrices, routing, "silu", FLOATS)
    triton_ops(batch_invariant=True).mix_experts(x.new_zeros(4, 64), mixture, INTS, None)


def all_cases(card):
    oldest = {"fp8": 89, "fp8-weights": 89, "fp8-blocks": 89, "int8": 80}  # refused on older cards
    schemes = [each for each in (None, *ALL_SCHEMES) if card.capability >= oldest.get(each, 0)]
    for dtype in (HALF, FULL):
        for shape in itertools.product(schemes, (8, 32, 64, 200, 1100), (False, True)):
            yield from (partial(each, dtype, *shape) for each in (products, experts, squared_relu))
        for shape in itertools.product((16, 32, 64, 128, 256), (16, 2048)):
            yield partial(adapters, dtype, *shape)
        kinds = ("prefill", "decode", "mixed", "invariant")
        for shape in itertools.product((dtype, FP8), (64, 128, 256), (4, 32), kinds):
            yield partial(attention, dtype, *shape)
        yield from (partial(attention, dtype, dtype, 512, 8, kind) for kind in kinds)
        for shape in itertools.product((64, 128, 256), (2, 7, 32)):
            if (card.capability, dtype, shape[0]) != (75, FULL, 256):  # a documented limit
                yield partial(training_pass, dtype, *shape)
        for shape in itertools.product((4, 200), (None, "mxfp4")):
            yield partial(gpt_oss, dtype, *shape)
        yield partial(recurrence, dtype, 128)
        if card.capability > 75 and (dtype != FULL or card.shared_kib > 99):  # another one
            yield partial(gemma4, dtype)
        if card.capability > 75:
            yield partial(deepseek, dtype)
        yield partial(the_rest, dtype)


def some_cases(card):
    """The launches that come nearest to a card's limit, and on Hopper each path of each kernel."""
    dtype = torch.bfloat16 if card.capability >= 80 else HALF
    yield partial(attention, dtype, dtype, 128, 4, "prefill")
    yield partial(attention, dtype, dtype, 128, 4, "invariant")
    yield partial(products, dtype, "fp8" if card.capability >= 89 else "int4-weights", 200, False)
    yield partial(adapters, dtype, 256, 16)
    if card.capability in (75, 89, 90):
        yield partial(training_pass, dtype, 128, 2)
        yield partial(gpt_oss, dtype, 200)
    if card.capability == 75:  # a bf16 checkpoint runs there too
        yield partial(products, torch.bfloat16, "int8-weights", 8, False)
    if card.capability in (75, 90):
        yield partial(recurrence, dtype, 128)
    if card.capability in (89, 90):
        yield partial(deepseek, dtype)
        yield partial(gemma4, dtype)
    if card.shared_kib < 100:
        yield partial(attention, FULL, FULL, 256, 4, "decode", window=9)
    if card.capability in (80, 90):
        yield partial(experts, dtype, None, 200, False)
        yield partial(products, dtype, "int8", 200, False)
        yield partial(attention, dtype, FP8, 128, 2, "decode")
        yield partial(the_rest, dtype)
    if card.is_hopper:
        yield from (partial(products, dtype, None, rows, False) for rows in (4, 64))
        yield from (partial(products, dtype, None, rows, True) for rows in (4, 200))
        yield partial(large_products, dtype)
        yield from (partial(products, dtype, "int4-wide", rows, False) for rows in (200, 1100))
        yield from (partial(products, dtype, "fp8", rows, True) for rows in (100, 4096))
        yield partial(products, FULL, "fp8", 4096, True)
        yield partial(attention, dtype, FP8, 128, 2, "invariant")
        yield partial(products, dtype, "fp8-weights", 64, False)
        yield from (partial(products, dtype, each, 4, False) for each in ("int4-zeros", "nf4"))
        yield partial(gpt_oss, dtype, 4, "mxfp4")
        yield partial(experts, dtype, None, 4, False)
        yield partial(squared_relu, dtype, None, 4, False)
        for kind in ("prefill", "invariant", "decode"):
            yield partial(attention, dtype, dtype, 256, 2, kind, window=9, softcap=50.0)
            yield partial(attention, dtype, dtype, 64, 2, kind, window=9, sinks=FLOATS[0])
        yield partial(attention, dtype, dtype, 128, 2, "mixed")
        yield partial(attention, dtype, FP8, 128, 2, "prefill")
        yield partial(attention, FULL, FULL, 64, 2, "prefill", window=9)
        yield partial(attention, dtype, dtype, 256, 2, "image", window=9)


def shared_bytes(kernel, grid, arguments, options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    shuffled = re.findall(r"(%\S+) = tt.reshape \S+ allow_reorder", compiled.asm["ttir"])
    indexed = re.findall(r'"tt.reduce"\((%\S+),', compiled.asm["ttir"])
    assert not {*shuffled} & {*indexed}, f"{compiled.name} takes an argmax in any order"
    return compiled.metadata.shared


def main():
    card, sizes = CARDS[int(sys.argv[1])], []
    absent_gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )

    def compile_instead_of_launching(kernel, grid):
        return lambda *args, **options: sizes.append(shared_bytes(kernel, grid, args, options))

    triton.runtime.driver.set_active(absent_gpu)
    JITFunction.__getitem__ = compile_instead_of_launching
    chip.of = lambda device: card
    largest = 0
    for case in (all_cases if sys.argv[2:] == ["all"] else some_cases)(card):
        sizes.clear()
        case()
        kib = [round(size / 1024, 1) for size in sizes]
        is_over = max(sizes, default=0) > card.shared_kib * 1024
        print(case.func.__name__, *case.args, kib, "TOO MUCH" * is_over, flush=True)
        largest = max(largest, 0, *sizes)
    sys.exit(not 0 < largest <= card.shared_kib * 1024)


if __name__ == "__main__":
    main()
