"""Work lists for the attention kernel, built on the host.

An item is one program's job for each KV head: some adjacent query tokens against a range of
keys. Its fields are the first token, the number of tokens (0 in padding), the first key, the end
of the keys, where the page table's row starts, and which of those tokens' parts it computes. Batch-
invariant attention has no parts: there the last field says that another item goes on from this one.

A decode row's `kv_lens` may be too long. The kernel stops at the row's position on the device.
"""

from dataclasses import dataclass, replace

import numpy as np

from sidecar.kernels.blocks import cdiv, next_power_of_2

ITEM_FIELDS = 6
_ONE_WAVE_KEYS = 384  # a decode step stays one wave while its items have no more
_PIECE_KEYS = 512  # further waves keep them about this long
_STRETCHES = np.linspace(1, 2, 9)
_SHORTEST_PIECE = 8  # blocks; each piece's sums go through memory
_ROOMY_KIB = 99  # of shared memory, which every GPU from Ampere on has, and all tilings fit


@dataclass(frozen=True)
class Tiling:
    """The kernel's block sizes. A lane is one query head of one token."""

    group: int  # query heads per KV head
    narrow_lanes: int
    wide_lanes: int
    keys: int
    warps: int
    stages: int
    # A decode step is cut into about so many items, to fill the GPU. Long rows are cut into up to
    # so many waves of them, in which short items fill the gaps that long ones leave.
    target_items: int = 0
    waves: int = 1

    @property
    def tokens_per_tile(self) -> int:
        return self.wide_lanes // self.group

    @property
    def can_share(self) -> bool:
        return self.tokens_per_tile > 2

    def within(self, shared_kib: int, dim: int, itemsize: int) -> "Tiling":
        """A T4 has less shared memory, and Triton widens its products' operands to fp32."""
        if shared_kib >= _ROOMY_KIB:
            return replace(self, keys=16) if dim > 256 else self
        most = max(32, next_power_of_2(self.group))
        narrow, wide = min(self.narrow_lanes, most), min(self.wide_lanes, most)
        keys = 16 if dim * itemsize > 512 else 32
        return replace(self, narrow_lanes=narrow, wide_lanes=wide, keys=keys)

    def max_items(self, rows: int) -> int:
        return rows + rows // 2 + self.waves * self.target_items

    def max_parts(self, rows: int) -> int:
        return 2 * rows + self.waves * self.target_items * min(rows, self.tokens_per_tile)


def prefill_tiling(
    group: int, dim: int, itemsize: int, is_hopper: bool = False, is_short: bool = False
) -> Tiling:
    """If it `is_short`, its large tiles would be too few to fill the GPU."""
    if is_hopper and 128 < dim <= 256 and itemsize == 2 and group <= 128:
        return Tiling(group, 128, 128, keys=32, warps=8, stages=5)
    is_small = dim <= 128 and itemsize == 2  # large tiles would overflow registers otherwise
    if is_hopper and is_small and is_short and group <= 64:
        return Tiling(group, 64, 64, keys=64, warps=4, stages=5)
    lanes = max(128 if is_small else 32 if dim <= 256 else 16, next_power_of_2(group))
    return Tiling(group, lanes, lanes, keys=32, warps=4, stages=5 if is_small else 1)


def invariant_tiling(group: int, dim: int, itemsize: int) -> Tiling:
    """One for every kind of step, on any GPU. Up to heads of 256, samples share their prompt."""
    is_small = dim <= 128 and itemsize == 2
    lanes = max(16, next_power_of_2(3 * group if dim <= 256 else group))
    return Tiling(group, lanes, lanes, 128 if is_small else 32, 4, stages=2 if is_small else 1)


def hopper_tilings(group: int, dim: int, few_rows: int, rows: int | None) -> tuple[Tiling, Tiling]:
    """For own keys and for shared ones; a prefill has no `rows`. Measured on an H100.

    With 16 bits and heads of up to 256, Hopper gives the same bits in any tile of 64 KiB. With
    `few_rows`, each program has a multiprocessor to itself. Two fit with 3 stages, three with 2.
    """

    def tiling(lanes: int, tokens: int, stages: int) -> Tiling:
        lanes = max(lanes, next_power_of_2(tokens * group))
        stages = min(stages, 3) if lanes >= 64 else stages  # whose buffers hold one more block
        return Tiling(
            group, lanes, lanes, 128 if dim <= 128 else 64, 8 if lanes > 64 else 4, stages
        )

    if rows is None:
        return (tiling(128, 1, stages=3),) * 2
    own = tiling(16, 1, stages={1: 5, 2: 3, 4: 3}.get(cdiv(rows, few_rows), 2))
    return own, tiling(32, 3, stages=3) if rows > 16 * few_rows else tiling(16, 3, stages=5)


def decode_tiling(
    group: int,
    dim: int,
    itemsize: int,
    kv_itemsize: int,
    kv_heads: int,
    multiprocessors: int,
    rows: int,
) -> Tiling:
    """Measured on an H100. A program of one warp needs no barriers, if its tile fits registers."""
    narrow = max(16, next_power_of_2(group))
    wide = max(narrow, 32) if dim <= 128 else narrow
    if 128 < dim <= 256 and kv_itemsize == 2:
        keys, warps, stages, wide = 64, 4, 2, max(narrow, 32)
    elif dim > 128 or itemsize > 2:
        keys, warps, stages = 32, 4, 1
    elif dim <= 64:
        keys, warps, stages = 32, 1, 2
    elif kv_itemsize == 1:
        keys, warps, stages, wide = 32, 1, 5, wide if group > 4 else narrow
    elif group <= (2 if rows >= 256 else 4):  # without a wide tile, one more program fits
        keys, warps, stages, wide = 64, 4, 3, narrow
    else:
        keys, warps, stages = 64, 4, 2
    target_items, waves = max(4 * multiprocessors // kv_heads, 1), 6 if rows <= 128 else 3
    return Tiling(group, narrow, wide, keys, warps, stages, target_items, waves)


def plan_prefill(
    query_lens: np.ndarray, kv_lens: np.ndarray, table_width: int, tiling: Tiling
) -> np.ndarray:
    """Items for rows whose last `query_lens` tokens are new."""
    row, rank = owners_and_ranks(_ceil_div(query_lens, tiling.tokens_per_tile))
    offset = rank * tiling.tokens_per_tile
    count = np.minimum(tiling.tokens_per_tile, query_lens[row] - offset)
    first = (query_lens.cumsum() - query_lens)[row] + offset
    end = (kv_lens - query_lens)[row] + offset + count
    zero = np.zeros_like(row)
    return _longest_first(first, count, zero, end, row * table_width, zero)


def reach_ahead(items: np.ndarray, last_keys: np.ndarray) -> None:
    """Lengthen prefill items to the `last_keys` that their tokens see, which ascend in a row."""
    items[:, 3] = last_keys[items[:, 0] + items[:, 1] - 1] + 1


def plan_decode(
    kv_lens: np.ndarray,
    group_sizes: np.ndarray,
    shared_lens: np.ndarray,
    table_width: int,
    tiling: Tiling,
    padded_rows: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Items, and where each row's parts start, in shapes that depend on `padded_rows` alone.

    Rows come in groups of `group_sizes`, which share their first `shared_lens` tokens. Those are
    read once for a tile of rows, and the rest once for each row.
    """
    # Tiles then have at least two rows on average.
    shared_lens = np.where((group_sizes > 1) & tiling.can_share, shared_lens, 0)
    rows, (shared, tiles, tile_rows) = len(kv_lens), _tiles(group_sizes, shared_lens, tiling)
    first = np.concatenate([tiles, np.arange(rows)])
    count = np.concatenate([tile_rows, np.ones(rows, np.int64)])
    start = np.concatenate([np.zeros_like(tiles), shared])
    end = np.concatenate([shared[tiles], kv_lens])

    length = end - start
    longest = _longest_piece(length, tiling)
    pieces = _ceil_div(length, longest)
    piece_len = _ceil_div(length, pieces * tiling.keys) * tiling.keys
    shared_parts = _ceil_div(shared, longest)
    first_part = np.concatenate([np.zeros_like(tiles), shared_parts])

    span, piece = owners_and_ranks(pieces)
    piece_start = start[span] + piece * piece_len[span]
    piece_end = np.minimum(piece_start + piece_len[span], end[span])
    items = np.zeros((tiling.max_items(padded_rows), ITEM_FIELDS), np.int32)
    items[: len(span)] = _longest_first(
        first[span], count[span], piece_start, piece_end, first[span] * table_width,
        first_part[span] + piece,
    )  # fmt: skip
    parts = np.zeros(padded_rows + 1, np.int32)
    parts[1 : rows + 1] = shared_parts + pieces[len(tiles) :]
    return items, parts.cumsum(dtype=np.int32)


def plan_invariant_decode(
    kv_lens: np.ndarray,
    group_sizes: np.ndarray,
    shared_lens: np.ndarray,
    table_width: int,
    tiling: Tiling,
    padded_rows: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Items for the whole blocks that groups share, and an item for the rest of each row.

    They are two launches, each as slow as its longest item. So a row without relatives does as
    many keys in the first as a group does. Of too many such items, the least useful are dropped.
    """
    longest = shared_lens[group_sizes > 1].max(initial=0)
    before_last = kv_lens[group_sizes.cumsum() - 1] - 1
    lens = np.where(group_sizes > 1, shared_lens, np.minimum(before_last, longest))
    shared, tiles, tile_rows = _tiles(group_sizes, lens - lens % tiling.keys, tiling)
    first = np.zeros((_most_shared_items(padded_rows), ITEM_FIELDS), np.int32)
    kept = np.argsort(-shared[tiles] * tile_rows, kind="stable")[: len(first)]
    tiles, tile_rows, is_kept = tiles[kept], tile_rows[kept], np.zeros(len(shared), bool)
    tile, rank = owners_and_ranks(tile_rows)
    is_kept[tiles[tile] + rank] = True
    first[: len(tiles)] = _longest_first(
        tiles, tile_rows, 0 * tiles, shared[tiles], tiles * table_width, np.ones_like(tiles)
    )
    rows, second = np.arange(len(kv_lens)), np.zeros((padded_rows, ITEM_FIELDS), np.int32)
    second[: len(rows)] = _longest_first(
        rows, np.ones_like(rows), shared * is_kept, kv_lens, rows * table_width, 0 * rows
    )
    return first, second


def plan_branches(query_lens: np.ndarray, kv_lens: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Prefill over rows of pages of one token that lie end to end."""
    items = plan_prefill(query_lens, kv_lens, 1, tiling)
    items[:, 4] = (kv_lens.cumsum() - kv_lens)[items[:, 4]]
    return items


def plan_tree_blocks(
    positions: np.ndarray, ends: np.ndarray, window: int | None, queries: int, keys: int
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of a block of `queries` and a block of `keys` in which some query sees some key.

    The tokens are a tree in depth-first order: those from a key up to its `ends` see it.
    """
    query_starts, key_starts = (np.arange(0, len(ends), size) for size in (queries, keys))
    first = key_starts // queries
    last = _ceil_div(np.maximum.reduceat(ends, key_starts), queries)
    key_blocks, rank = owners_and_ranks(last - first)
    query_blocks = first[key_blocks] + rank
    earliest = np.minimum.reduceat(positions, query_starts)[query_blocks]
    latest = np.maximum.reduceat(positions, key_starts)[key_blocks]
    is_near = earliest - latest < (window or len(ends))
    return query_blocks[is_near], key_blocks[is_near]


def cut_lists(starts: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut lists that lie end to end into pieces of about a `count`-th of all, or whole if short.

    Return each piece's list, start and end, and where each list's pieces start.
    """
    longest = max(cdiv(int(starts[-1]), count), _SHORTEST_PIECE)
    pieces = _ceil_div(np.diff(starts), longest)
    owner, rank = owners_and_ranks(pieces)
    first = starts[owner] + rank * longest
    last = np.minimum(first + longest, starts[owner + 1])
    return np.stack([owner, first, last], axis=1), np.append(0, pieces.cumsum())


def _longest_piece(lengths: np.ndarray, tiling: Tiling) -> int:
    """The shortest with which all pieces fit whole waves, as a few more would be a slow one."""
    even = cdiv(int(lengths.sum()), tiling.target_items * tiling.keys) * tiling.keys
    if even <= _ONE_WAVE_KEYS:
        return even
    waves = min(max(cdiv(even, _PIECE_KEYS), 2), tiling.waves)
    choices = np.ceil(even / waves / tiling.keys * _STRETCHES).astype(np.int64) * tiling.keys
    fits = _ceil_div(lengths, choices[:, None]).sum(1) <= waves * tiling.target_items
    return int(choices[fits.argmax() if fits.any() else -1])


def _most_shared_items(rows: int) -> int:
    """Each that is padding still takes a multiprocessor for a moment."""
    return min(rows, max(rows // 4, 64))


def _tiles(
    group_sizes: np.ndarray, shared_lens: np.ndarray, tiling: Tiling
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's shared keys, and the first row and the size of each tile that reads some."""
    per_tile, (group, rank) = tiling.tokens_per_tile, owners_and_ranks(group_sizes)
    shared = shared_lens[group]
    tiles = np.flatnonzero((rank % per_tile == 0) & (shared > 0))
    return shared, tiles, np.minimum(per_tile, (group_sizes[group] - rank)[tiles])


def _longest_first(*fields: np.ndarray) -> np.ndarray:
    """Stack the fields into items. Short ones go last, where they fill the gaps."""
    return np.array(fields, np.int32).T[(fields[2] - fields[3]).argsort(kind="stable")]


def owners_and_ranks(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts `[2, 1]`: owners `[0, 0, 1]` and ranks within the owner `[0, 1, 0]`."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def _ceil_div(numerator: np.ndarray | int, denominator: np.ndarray | int) -> np.ndarray:
    return np.floor_divide(numerator + (denominator - 1), denominator)
