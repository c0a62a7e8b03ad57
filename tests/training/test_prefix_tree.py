"""Random sequences over two tokens, which share many prefixes, against sets of those prefixes."""

import random

import numpy as np
import pytest

from sidecar.kernels.attention_plan import cut_lists, plan_tree_blocks
from sidecar.training.prefix_tree import pack


@pytest.mark.parametrize("seed", range(40))
def test_each_prefix_is_there_once_and_sees_only_its_own_tokens(seed):
    rng = random.Random(seed)
    sequences = [rng.choices([1, 256], k=rng.randint(1, 9)) for _ in range(rng.randint(1, 12))]
    tree = pack([*map(np.array, sequences)])
    prefixes = {}
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.ids[path].tolist() == sequence
        assert tree.positions[path].tolist() == [*range(len(sequence))]
        prefixes |= {token: tuple(sequence[: end + 1]) for end, token in enumerate(path)}
    assert len({*prefixes.values()}) == len(prefixes) == len(tree.ids)
    assert np.concatenate([path[-new:] for path, new in tree.branches]).tolist() == sorted(prefixes)

    sees = {
        (q, k) for q in prefixes for k, own in prefixes.items() if prefixes[q][: len(own)] == own
    }
    assert sees == {(q, k) for k, end in enumerate(tree.ends) for q in range(k, end)}
    window, queries, keys = rng.choice([None, 1, 3]), rng.randint(1, 5), rng.randint(1, 5)
    near = {(q, k) for q, k in sees if len(prefixes[q]) - len(prefixes[k]) < (window or 99)}
    planned = [
        *zip(*plan_tree_blocks(tree.positions, tree.ends, window, queries, keys), strict=True)
    ]
    assert len({*planned}) == len(planned)
    assert {(q // queries, k // keys) for q, k in near} <= {*planned}


@pytest.mark.parametrize("seed", range(10))
def test_pieces_cover_their_lists_and_none_is_long(seed):
    rng = np.random.default_rng(seed)
    lengths, count = rng.geometric(0.02, rng.integers(1, 30)), int(rng.integers(1, 60))
    pieces, piece_starts = cut_lists(np.append(0, lengths.cumsum()), count)
    owners, firsts, lasts = pieces.T
    assert [*firsts, lengths.sum()] == [0, *lasts]
    assert (
        owners.repeat(lasts - firsts).tolist() == np.arange(len(lengths)).repeat(lengths).tolist()
    )
    assert piece_starts.tolist() == owners.searchsorted(range(len(lengths) + 1)).tolist()
    assert (lasts - firsts).max() <= max(lengths.sum() / count + 1, 8)
