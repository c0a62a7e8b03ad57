import numpy as np
import pytest
import torch

from sidecar.kv_cache.layout import CacheLayout, Full, Window
from sidecar.kv_cache.storage import KVStorage, page_bytes
from sidecar.memory.region import Region

UNLIKE = [Window(4, 16, 20), Full(1, 32), Window(3, 8, 40), Full(2, 16), Window(4, 16, 20)]


@pytest.mark.parametrize("max_window", [0, 30, 100])
def test_layers_of_any_shapes_never_overlap_and_fit_their_budget(max_window):
    layout, region = CacheLayout(UNLIKE, max_window), Region("kv_cache", torch.device("cpu"))
    storage = KVStorage(layout, 5, torch.float32, region)
    assert layout.window == {0: 0, 30: 20, 100: 40}[max_window]
    assert region.num_bytes <= 6 * page_bytes(layout, torch.float32)
    places = np.arange(1, 6)[:, None].repeat(len(UNLIKE), 1)
    if layout.window:
        blocks = 1 + np.random.default_rng(0).permutation(layout.num_blocks(5))
        places = layout.locate(blocks.reshape(5, -1))
    written = [torch.randn(2, 5, each.num_kv_heads, 16, each.head_dim) for each in UNLIKE]
    for kv, own, values in zip(storage.layers, places.T, written, strict=True):
        kv[:, own] = values
    for kv, own, values in zip(storage.layers, places.T, written, strict=True):
        assert torch.equal(kv[:, own], values)


@pytest.mark.parametrize(("full", "sliding"), [(4, 22), (5, 29), (10, 52), (0, 32), (28, 0)])
def test_a_whole_page_has_no_padding(full, sliding):
    layout = CacheLayout([Window(4, 256, 1024)] * sliding + [Full(4, 256)] * full, 8192)
    whole = 2 * 16 * (full + sliding) * 4 * 256 * 2
    assert whole <= page_bytes(layout, torch.bfloat16) < 1.003 * whole
