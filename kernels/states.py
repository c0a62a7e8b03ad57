"""What the delta rule and the scan do alike with a program's block of a recurrent state."""

import triton
import triton.language as tl


@triton.jit
def load_state(
    states_ptr, head, pages, keys, values, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
):
    """Its cells, and what they hold. `head` counts through all slots. Without `pages` it is 0."""
    cells = states_ptr + ((head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :])
    is_stored = keys < tl.where(pages > 0, KEY_DIM, 0)
    return cells, tl.load(cells, is_stored[:, None] & (values < VALUE_DIM)[None, :], 0.0)


@triton.jit
def advanced(state, k, updates, decays, PRECISION: tl.constexpr):
    """The state after a page. `decays` are logarithms, from the page's start."""
    last = tl.min(decays)
    faded = tl.trans(k * tl.exp(last - decays)[:, None])
    return tl.exp(last) * state + tl.dot(faded, updates, input_precision=PRECISION)
