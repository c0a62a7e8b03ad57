from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

pytest.importorskip("triton")


from sidecar.kernels import attention, attention_plan, chip
from sidecar.kernels.attention import Work
from sidecar.kernels.cache import LayerCache
from sidecar.kernels.reference import attention as reference
from sidecar.runner.attention.torch_backend import TorchAttention
from sidecar.runner.attention.triton_backend import BatchInvariantAttention, TritonAttention
from sidecar.scheduler.batch import Batch
from sidecar.training.prefix_tree import pack
from tests.kernels.conftest import Target
from tests.kernels.matrices import assert_same_gradients
from tests.kernels.trees import attend_over

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SHAPES = pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "options"),
    [
        (2, 2, 16, {"dtype": E5M2}),
        (7, 1, 80, {"window": 40}),
        (6, 2, 64, {"window": 5}),
        (6, 2, 64, {"window": 5, "sinks": [-3.0, 0.0, 1.0, 2.0, 5.0, 9.0]}),
        (4, 2, 128, {}),
        (4, 1, 128, {}),
        (4, 2, 128, {"dtype": E4M3}),
        (8, 1, 256, {"softcap": 2.0, "score_scale": 0.1}),
        (2, 1, 512, {"sinks": [3.0, 6.0]}),
        (20, 2, 512, {"latent_dim": 512}),
    ],
)


def paged_cache(target, kv_heads, dim, kv_lens, group_sizes, shared_lens, dtype=None, **options):
    """Scattered pages that groups share, with NaN in every slot that no row has written."""
    width = -(-max(kv_lens) // 16)
    table = np.random.default_rng(0).permutation(len(kv_lens) * width).reshape(-1, width)
    ends = np.cumsum(group_sizes)
    for end, size, shared in zip(ends, group_sizes, shared_lens, strict=True):
        table[end - size : end, : shared // 16] = table[end - size, : shared // 16]
    is_written = torch.zeros(table.size, 16, dtype=torch.bool)
    for pages, length in zip(table, kv_lens, strict=True):
        is_written[pages.repeat(16)[:length], np.arange(length) % 16] = True
    is_latent = "latent_dim" in options
    kv = target.randn(
        2 - is_latent, table.size, 1 if is_latent else kv_heads, 16, dim + 64 * is_latent
    )
    kv.masked_fill_(~is_written[:, None, :, None].to(target.device), float("nan"))
    if "sinks" in options:
        options["sinks"] = kv.new_tensor(options["sinks"])
    if dtype:
        options["scales"] = torch.tensor([2**-3, 2**-5], device=target.device)
        kv = (kv / options["scales"].view(2, 1, 1, 1, 1)).to(dtype)
    return LayerCache(kv, **options), target.ints(table)


def assert_equals_reference(target, out, q, cache, table, query_lens, kv_lens):
    if cache.format and target.dtype == torch.float32:  # its products are in fp16
        target = target._replace(dtype=torch.float16)
    cache, outs = cache if cache.format else cache._replace(kv=cache.kv.float()), []
    for row, queries in enumerate(q.float().split(query_lens.tolist())):
        lens = torch.tensor(kv_lens[row : row + 1], device=q.device)
        gather = reference.locate_keys(
            cache.kv, table[row : row + 1], lens, len(queries), cache.window
        )
        outs.append(reference.attend(queries, cache, gather))
    target.assert_close(out, torch.cat(outs))


@SHAPES
def test_prefill_and_extend(target, heads, kv_heads, dim, options):
    query_lens, kv_lens = np.array([70, 1, 33, 16]), np.array([70, 1, 150, 32])
    kv, table = paged_cache(target, kv_heads, dim, kv_lens, [4], [0], **options)
    q = target.randn(query_lens.sum(), heads, kv.kv.shape[-1])
    positions = np.concatenate(
        [np.arange(end - n, end) for n, end in zip(query_lens, kv_lens, strict=True)]
    )
    shape = heads // kv_heads, dim, q.element_size(), chip.of(q.device).is_hopper
    for tiling in {attention_plan.prefill_tiling(*shape, is_short) for is_short in (False, True)}:
        items = attention_plan.plan_prefill(query_lens, kv_lens, table.shape[1], tiling)
        out = attention.prefill_attention(
            q, kv, Work(tiling, table, target.ints(positions), target.ints(items))
        )
        assert_equals_reference(target, out, q, kv, table, query_lens, kv_lens)


def test_the_tiles_of_a_card_with_little_shared_memory(target):
    """They have 16 keys, in fp32 with heads of 256."""
    kv_lens, sizes, shared = map(np.array, ([40, 50], [2], [32]))
    kv, table = paged_cache(target, 1, 256, kv_lens, sizes, shared)
    q = target.randn(2, 2, 256)
    tiling = attention_plan.decode_tiling(2, 256, 4, 4, 1, 2, 2).within(64, 256, 4)
    plan = attention_plan.plan_decode(kv_lens, sizes, shared, table.shape[1], tiling, 2)
    out = attention.decode_attention(
        q, kv, Work(tiling, table, *map(target.ints, (kv_lens - 1, *plan)))
    )
    assert_equals_reference(target, out, q, kv, table, np.ones(2, int), kv_lens)


@SHAPES
def test_decode_with_shared_prefixes_and_padding(target, heads, kv_heads, dim, options):
    kv_lens = np.array([1, *range(161, 171), 400, 49, 90])
    group_sizes, shared_lens = np.array([1, 10, 1, 2]), np.array([0, 160, 0, 48])
    kv, table = paged_cache(target, kv_heads, dim, kv_lens, group_sizes, shared_lens, **options)
    q = target.randn(20, heads, kv.kv.shape[-1])
    tiling = attention_plan.decode_tiling(
        heads // kv_heads, dim, q.itemsize, kv.kv.itemsize, kv_heads, 6, 100
    )
    items, part_starts = attention_plan.plan_decode(
        kv_lens, group_sizes, shared_lens, table.shape[1], tiling, padded_rows=20
    )
    out = attention.decode_attention(
        q, kv, Work(tiling, table, *map(target.ints, (kv_lens - 1, items, part_starts)))
    )
    assert_equals_reference(target, out[:14], q[:14], kv, table, np.ones(14, int), kv_lens)
    assert not out[14:].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"), [(9, 3, 64, E4M3), (8, 1, 256, E4M3), (4, 1, 128, E5M2)]
)
def test_invariant_attention_in_8_bits_with_other_heads(heads, kv_heads, dim, dtype):
    test_invariant_attention_has_the_same_bits_shared_alone_and_in_a_prefill(
        Target("cuda", torch.bfloat16), None, heads, kv_heads, dim, {"dtype": dtype}
    )


@SHAPES
def test_invariant_attention_has_the_same_bits_shared_alone_and_in_a_prefill(
    target, sums_in_order, heads, kv_heads, dim, options
):
    kv_lens, sizes, shared = map(np.array, ([150, 145, 146, 200, 147, 148], [1, 5], [0, 144]))
    kv, table = paged_cache(target, kv_heads, dim, kv_lens, sizes, shared, **options)
    q, width = target.randn(6, heads, kv.kv.shape[-1]), table.shape[1]
    spec = SimpleNamespace(num_heads=heads, num_kv_heads=kv_heads, head_dim=dim)
    tilings = BatchInvariantAttention(spec, q.dtype, kv.kv.dtype, q.device).tilings

    def decode(shared, tiling, sharing):
        plan = attention_plan.plan_invariant_decode(kv_lens, sizes, shared, width, sharing, 8)
        (first, rest), places = map(target.ints, plan), (table, target.ints(kv_lens - 1))
        works = Work(tiling, *places, rest), Work(sharing, *places, first)
        return attention.invariant_attention(q, kv, *works)

    out = decode(shared, *tilings(4096))
    assert_equals_reference(target, out, q, kv, table, np.ones(6, int), kv_lens)
    assert torch.equal(out, decode(0 * shared, *tilings(1)))
    assert not q.is_cuda or torch.equal(out, decode(shared, *tilings(256 // kv_heads)))
    # Row 3 amid a chunk, whose later tokens make its last block longer.
    kv.kv[:, int(table[3, 12]), :, 8:] = kv.kv[:, int(table[3, 0]), :, 8:]
    chunk, tiling = torch.cat([target.randn(10, heads, kv.kv.shape[-1]), q[3:]]), tilings(None)[0]
    items = attention_plan.plan_prefill(np.array([13]), np.array([202]), width, tiling)
    places = table[3:].clone(), target.ints(range(189, 202)), target.ints(items)
    assert torch.equal(attention.invariant_attention(chunk, kv, Work(tiling, *places))[10], out[3])


@pytest.mark.parametrize("backend", ["torch", "split", "invariant"])
@pytest.mark.parametrize("window", [None, 40])
def test_decode_stops_at_the_true_position_when_the_host_has_upper_bounds(target, backend, window):
    """The last row's bound reaches whole blocks, and whole items, that it has no key in."""
    kv_lens, sizes, shared = map(np.array, ([129, 140, 190, 1, 70], [3, 1, 1], [128, 0, 0]))
    cache, table = paged_cache(target, 1, 16, kv_lens + 64, sizes, shared, window=window)
    for pages, length in zip(table.long(), kv_lens, strict=True):
        late = torch.arange(length, length + 64, device=table.device)
        cache.kv[:, pages[late // 16], :, late % 16] = float("nan")
    q, ones = target.randn(5, 2, 16), np.ones(5, int)
    spec = SimpleNamespace(num_heads=2, num_kv_heads=1, head_dim=16)
    planner = TorchAttention()
    if backend != "torch":
        kind = TritonAttention if backend == "split" else BatchInvariantAttention
        planner = kind(spec, q.dtype, q.dtype, q.device)
        planner._few_rows = min(planner._few_rows, 1)  # so that five rows share

    def attend(bounds):
        batch = Batch(ones, bounds, table.cpu().numpy(), req_slots=ones)
        batch.group_sizes, batch.shared_lens = sizes, shared
        arrays, attend = planner.plan(batch, None)
        inputs = {name: target.ints(x) for name, x in {**arrays, "positions": kv_lens - 1}.items()}
        return attend(inputs, q, cache)

    out = attend(kv_lens + np.array([64, 3, 0, 64, 64]))
    assert_equals_reference(target, out, q, cache, table, ones, kv_lens)
    assert backend != "invariant" or torch.equal(out, attend(kv_lens))


@pytest.mark.parametrize("kind", [TritonAttention, BatchInvariantAttention])
def test_prefill_runs_beside_decode_rows_whose_padding_lies_over_it(target, kind):
    query_lens, kv_lens = np.array([1, 1, 1, 21, 5]), np.array([150, 131, 40, 90, 5])
    sizes, shared = np.array([2, 1]), np.array([128, 0])
    cache, table = paged_cache(target, 1, 128, kv_lens, [2, 3], shared)
    batch = Batch(query_lens, kv_lens, table.cpu().numpy(), token_ids=np.zeros(26))
    batch.group_sizes, batch.shared_lens = sizes, shared
    q, spec = target.randn(32, 2, 128), SimpleNamespace(num_heads=2, num_kv_heads=1, head_dim=128)
    planner = kind(spec, q.dtype, q.dtype, q.device, max_mixed_rows=8)
    planner._few_rows = min(planner._few_rows, 1)
    arrays, attend = planner.plan(batch, 32)
    arrays = {**arrays, "positions": batch.token_places()[0]}
    out = attend({name: target.ints(each) for name, each in arrays.items()}, q, cache)
    assert_equals_reference(target, out[:29], q[:29], cache, table, query_lens, kv_lens)


@pytest.mark.parametrize("seed", range(20))
def test_the_two_invariant_launches_meet_each_key_of_each_row_once(seed):
    rng, tiling = np.random.default_rng(seed), attention_plan.invariant_tiling(2, 128, 2)
    sizes = rng.choice([1, 1, 2, 3, 20], rng.integers(1, 150))
    shared = rng.integers(0, 60, len(sizes)) * 16 * (sizes > 1)
    kv_lens = shared.repeat(sizes) + rng.integers(1, 900, sizes.sum())
    plan = attention_plan.plan_invariant_decode(kv_lens, sizes, shared, 1, tiling, len(kv_lens))
    done, is_alone = 0 * kv_lens, (sizes == 1).repeat(sizes)
    for launch, hands_on in zip(plan, (1, 0), strict=True):
        for first, count, start, end, _, goes_on in launch[launch[:, 1] > 0]:
            assert (done[first : first + count] == start).all() and start < end
            assert start % tiling.keys == 0 and goes_on == hands_on
            assert count == 1 or end <= shared.repeat(sizes)[first]
            assert not is_alone[first] or count == 1
            done[first : first + count] = end
    assert (done == kv_lens).all()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_page_map_is_followed_and_no_freed_page_is_read(target, batch_invariant):
    """The rows share pages that only the first one's window still reaches."""
    kv_lens, sizes, shared = map(np.array, ([150, 200, 260], [3], [144]))
    whole, table = paged_cache(target, 1, 16, kv_lens, sizes, shared, window=20)
    q, width, rng = target.randn(3, 2, 16), table.shape[1], np.random.default_rng(1)
    page_map, kv = rng.permutation(table.numel()), torch.full_like(whole.kv, float("nan"))
    for pages, length in zip(table.tolist(), kv_lens, strict=True):
        seen = pages[(length - 20) // 16 :]
        kv[:, page_map[seen]] = whole.kv[:, seen]
    cache = whole._replace(kv=kv, page_map=target.ints(page_map))
    places, plan = (table, target.ints(kv_lens - 1)), (kv_lens, sizes, shared, width)
    if batch_invariant:
        tiling = attention_plan.invariant_tiling(2, 16, q.itemsize)
        first, rest = map(target.ints, attention_plan.plan_invariant_decode(*plan, tiling, 4))
        works = Work(tiling, *places, rest), Work(tiling, *places, first)
        out = attention.invariant_attention(q, cache, *works)
        assert torch.equal(out, attention.invariant_attention(q, whole, *works))
    else:
        tiling = attention_plan.decode_tiling(2, 16, q.itemsize, q.itemsize, 1, 2, 3)
        items = map(target.ints, attention_plan.plan_decode(*plan, tiling, 3))
        out = attention.decode_attention(q, cache, Work(tiling, *places, *items))
    for each in (whole, cache):
        assert_equals_reference(target, out, q, each, table, np.ones(3, int), kv_lens)


def test_a_launch_of_padding_alone_waits_for_the_kernel_before_it(target, monkeypatch):
    if target.device != "cpu":
        pytest.skip("only the interpreter shows its calls")
    waits = []
    monkeypatch.setattr(attention, "await_inputs", waits.append)
    kv, table = paged_cache(target, 2, 16, np.array([3]), np.array([1]), np.array([0]))
    padding = target.ints(np.zeros((2, attention_plan.ITEM_FIELDS)))
    tiling = attention_plan.invariant_tiling(2, 16, 4)
    attention.invariant_attention(
        target.randn(1, 4, 16), kv, Work(tiling, table, target.ints([2]), padding)
    )
    assert waits


@pytest.mark.parametrize("sinks", [None, torch.tensor([-2.0, 0.0, 1.0, 4.0])])
def test_reference_equals_the_float64_formula(sinks):
    torch.manual_seed(0)
    kv, q = torch.randn(2, 3, 2, 16, 8), torch.randn(5, 4, 8)
    table = torch.tensor([[2, 0]])
    gather = reference.locate_keys(kv, table, torch.tensor([20]), 5, window=7)
    out = reference.attend(q, LayerCache(kv, sinks=sinks), gather)
    keys, values = kv[:, table[0]].double().transpose(1, 2).flatten(2, 3)
    for token, position in enumerate(range(15, 20)):
        for head in range(4):
            seen = slice(position - 6, position + 1)
            weights = (keys[head // 2, seen] @ q[token, head].double() / 8**0.5).exp()
            weights /= weights.sum() + (0 if sinks is None else sinks[head].exp())
            expected = weights @ values[head // 2, seen]
            torch.testing.assert_close(out[token, head], expected.float())


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    groups=st.lists(
        st.tuples(st.integers(0, 40), st.lists(st.integers(1, 900), min_size=1, max_size=40)),
        min_size=1,
        max_size=6,
    ),
    group=st.sampled_from([1, 2, 4, 7, 8, 16, 40]),
    multiprocessors=st.sampled_from([1, 20, 132]),
    kv_itemsize=st.sampled_from([1, 2]),
    padding=st.sampled_from([0, 256]),
)
def test_a_decode_plan_reads_each_key_once_and_fits_its_buffers(
    groups, group, multiprocessors, kv_itemsize, padding
):
    kv_lens = np.array([16 * pages + own for pages, owns in groups for own in owns])
    sizes = np.array([len(owns) for _, owns in groups])
    shared = np.array([16 * pages for pages, _ in groups])
    rows = max(len(kv_lens), padding)
    tiling = attention_plan.decode_tiling(group, 128, 2, kv_itemsize, 4, multiprocessors, rows)
    items, part_starts = attention_plan.plan_decode(kv_lens, sizes, shared, 1, tiling, rows)

    reads = np.zeros((len(kv_lens), kv_lens.max()), int)
    parts = []
    for first, count, start, end, _, part in items:
        reads[first : first + count, start:end] += 1
        parts += (part_starts[first : first + count] + part).tolist()
    assert (reads == (np.arange(kv_lens.max()) < kv_lens[:, None])).all()
    assert sorted(parts) == list(range(part_starts[-1]))
    assert part_starts[-1] <= tiling.max_parts(rows)
    assert items[:, 1].max() <= tiling.tokens_per_tile


def test_heads_of_512_over_a_tree_have_the_gradients_of_its_sequences(target):
    tree = pack([np.arange(24), np.r_[:18, 50:62]])
    q, kv = target.randn(36, 4, 512), target.randn(2, 36, 2, 1, 512)
    leaves = [q.requires_grad_(), kv.requires_grad_()]
    out, expected = attend_over(tree, q, LayerCache(kv)), []
    for path in tree.paths:
        heads = (each[path].double().transpose(0, 1) for each in (q, *kv.squeeze(3)))
        own = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        expected.append(own.transpose(0, 1))
    actual = torch.cat([out[path] for path in tree.paths])
    target.assert_close(actual, torch.cat(expected))
    assert_same_gradients(actual, torch.cat(expected), leaves)
