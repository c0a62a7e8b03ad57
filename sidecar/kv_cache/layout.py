"""What each layer of a model caches, and how that is laid out in a pool's memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sidecar.config import PAGE_SIZE


class Full(NamedTuple):
    """A layer that keeps the keys and values of every token."""

    num_kv_heads: int
    head_dim: int


class Window(NamedTuple):
    """A layer whose queries see only the last `size` tokens, their own included."""

    num_kv_heads: int
    head_dim: int
    size: int


class Latent(NamedTuple):
    """A layer that keeps one vector for every token, which gives all heads' keys and values."""

    width: int


class Recurrent(NamedTuple):
    """A layer that keeps one state for a whole sequence, and its last `rows` inputs."""

    shape: tuple[int, ...]
    rows: int
    width: int

    @property
    def taps(self) -> int:
        return self.rows - ring_rows(0)


CacheSpec = Full | Window | Latent | Recurrent


def ring_rows(taps: int) -> int:
    """A page of inputs to replay, and those before it that a convolution sees."""
    return PAGE_SIZE + taps - 1


def delta_cache(key_heads: int, heads: int, key_dim: int, value_dim: int, rows: int) -> Recurrent:
    """The gated delta rule keeps each token's unit keys and updates beside its input."""
    keys, values = key_heads * key_dim, heads * value_dim
    return Recurrent((heads, key_dim, value_dim), rows, 3 * keys + 2 * values + 2 * heads)


def stored_shape(layer: Full | Window | Latent, pages: int, page_size: int) -> tuple[int, ...]:
    """`[keys and values, page, head, token, dim]`. Latents stand for both."""
    if isinstance(layer, Latent):
        return 1, pages, 1, page_size, layer.width
    return 2, pages, layer.num_kv_heads, page_size, layer.head_dim


class CacheLayout:
    """Cuts a page into equal blocks: those of its full layers, and those of its window layers.

    Any block serves either kind, so long and short sequences draw on one pool. Windows of
    `max_window` or more are kept whole. If all are, `window` is 0 and a page is never cut.
    A width is half of the numbers of one token. Recurrent layers have no part in a page.
    """

    def __init__(self, specs: Sequence[CacheSpec], max_window: int) -> None:
        self.recurrent = [each for each in specs if isinstance(each, Recurrent)]
        self.layers = layers = [each for each in specs if not isinstance(each, Recurrent)]
        sizes = np.array([each.size if isinstance(each, Window) else 0 for each in layers], int)
        slides = (sizes > 0) & (sizes < max_window)
        slides[:1] &= not slides.all()  # each page keeps a block, which bounds their number
        self.window = int(sizes[slides].max(initial=0))
        self._widths = np.array([math.prod(stored_shape(each, 1, 1)) // 2 for each in layers])

        starts, ends = [], [0, 0]
        for width, part in zip(self._widths.tolist(), slides.tolist(), strict=True):
            starts.append(ends[part] + -ends[part] % width)
            ends[part] = starts[-1] + width
        full, sliding = (end + -end % math.lcm(*self._widths.tolist()) for end in ends)
        self._starts = np.array(starts) + slides * full
        self.block_width = math.gcd(full, sliding) or 1  # no layer may attend
        self.full_blocks, self.window_blocks = full // self.block_width, sliding // self.block_width

    def num_blocks(self, num_pages: int) -> int:
        return num_pages * (self.full_blocks + self.window_blocks)

    def max_pages(self, num_pages: int) -> int:
        """How many pages without their windows fit in the memory of `num_pages` whole ones."""
        return self.num_blocks(num_pages) // self.full_blocks

    def locate(self, blocks: np.ndarray) -> np.ndarray:
        """From `[page, block]` to `[page, layer]`: where each layer's view of the pool has it."""
        columns, offsets = np.divmod(self._starts, self.block_width)
        return (blocks[:, columns] * np.int64(self.block_width) + offsets) // self._widths
