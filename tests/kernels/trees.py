from types import SimpleNamespace

import numpy as np

from sidecar.kernels import attention_plan, chip
from sidecar.kernels.attention import Work
from sidecar.kernels.gradients import attention
from sidecar.runner.attention.triton_backend import BatchInvariantAttention
from sidecar.runner.transfer import upload


def attend_over(tree, q, cache):
    """The training pass's attention, in the tiles of the device."""
    spec = SimpleNamespace(
        num_heads=q.shape[1], num_kv_heads=cache.kv.shape[2], head_dim=q.shape[2]
    )
    tiling, _ = BatchInvariantAttention(spec, q.dtype, q.dtype, q.device).tilings(None)
    paths, new = zip(*tree.branches, strict=True)
    items = attention_plan.plan_branches(np.array(new), np.array([*map(len, paths)]), tiling)
    arrays = {"page_table": np.concatenate(paths), "positions": tree.positions, "items": items}
    work = Work(tiling, **upload(arrays, q.device))
    backward = attention.backward_tiling(spec.head_dim, q.itemsize, chip.of(q.device))
    arrays = attention.plan_backward(tree.positions, tree.ends, cache.window, backward, 4)
    plan = attention.TreeWork(backward, **upload(arrays, q.device))
    return attention.tree_attention(q, cache, work, plan)
