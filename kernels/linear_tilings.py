"""Chooses the block sizes of a dense layer's product. All were measured on an H100."""

import functools
import itertools

import torch

from sidecar.kernels import chip
from sidecar.kernels.activation import has_gate
from sidecar.kernels.blocks import cdiv, next_power_of_2
from sidecar.kernels.matrix import LONGEST_SPAN, Matrix
from sidecar.kernels.product import INVARIANT_TOKENS, Tiling, group_of, plain_tiling

_BAND = 64  # the least that Hopper's own matrix instruction takes
_SHARED_BYTES = 228 * 1024  # of one of Hopper's multiprocessors

# Their depths are for inputs of 16 bits, and double for those of 8.
INVARIANT_TILINGS = (
    Tiling(64, 16, 128, 8), Tiling(64, 32, 128, 8), Tiling(64, 64, 128, 6), Tiling(128, 64, 128, 4),
    Tiling(128, 128, 64, 4, warps=8), Tiling(128, 256, 64, 4, warps=8),
    Tiling(16, 16, 512, 5, warps=2),
)  # fmt: skip
INVARIANT_GATED_TILINGS = (
    Tiling(64, 16, 128, 4), Tiling(64, 32, 128, 4), Tiling(64, 64, 128, 4), Tiling(64, 128, 64, 6),
    Tiling(128, 128, 64, 4, warps=8),
)  # fmt: skip
LARGE_TILINGS = (
    Tiling(64, 64, 64, 10), Tiling(128, 64, 64, 8), Tiling(128, 128, 64, 6),
    Tiling(256, 128, 64, 3, warps=8, stays=True),
)  # fmt: skip
LARGE_GATED_TILINGS = Tiling(64, 128, 64, 3), Tiling(128, 128, 64, 4, warps=8)


def are_few(x: torch.Tensor) -> bool:
    return len(x) <= (128 if x.element_size() == 1 else 64)


def hopper_multiprocessors(x: torch.Tensor) -> int:
    gpu = chip.of(x.device)
    return gpu.multiprocessors if gpu.is_hopper and x.element_size() <= 2 else 0


def choose_tiling(x: torch.Tensor, matrix: Matrix, activation: str) -> Tiling | None:
    """For few rows: about a program for each multiprocessor, as a second wave would be slow."""
    is_gated, cores = has_gate(activation), hopper_multiprocessors(x)
    if cores and matrix.scheme and not matrix.scheme.quantizes_inputs:
        narrow = _narrow_tiling(x, matrix, activation, cores)
        return narrow or _unpacking_tiling(x, matrix, is_gated, bool(activation), cores)
    (rows, inputs), bands = x.shape, cdiv(matrix.outputs >> is_gated, _BAND)
    longest = 256 // matrix.values.element_size()
    if not (cores and are_few(x)) or inputs % longest:
        return None
    splits = [n for n in (2, 4, 8) if bands * n <= 1.5 * cores and inputs % (longest * n) == 0]
    parts = 1 if activation else max(splits, default=1)  # an activation needs the whole sum
    tokens = max(next_power_of_2(rows), 16)
    room = _SHARED_BYTES // cdiv(bands * parts, cores) - 1024
    step_bytes = (_BAND << is_gated) * matrix.values.element_size() + tokens * x.element_size()
    is_plain = not (matrix.scheme or activation)
    # One that widens feeds attention, which can read its work list and first keys meanwhile.
    is_eager = is_plain and matrix.outputs > inputs and bands * parts <= cores
    for depth in (longest, longest // 2):
        stages = min(room // (depth * step_bytes), 6 if is_plain and tokens <= 32 else 4)
        if stages >= 3 and 3 * bands * parts >= cores:
            return Tiling(_BAND, tokens, depth, stages, parts, is_eager=is_eager)
    return None


def _narrow_tiling(x: torch.Tensor, matrix: Matrix, activation: str, cores: int) -> Tiling | None:
    """For 4 bits and very few rows. The older matrix instruction lets a warp unpack on meanwhile,
    and its narrow bands make several programs for each multiprocessor."""
    (rows, inputs), band, depth = x.shape, _BAND // 2, 2 * LONGEST_SPAN
    has_long_groups = matrix.values.dtype == torch.uint8 and group_of(matrix) >= LONGEST_SPAN
    if rows > 16 or inputs % depth or not has_long_groups:
        return None
    splits = [n for n in (2, 4, 8) if not activation and inputs % (depth * n) == 0]
    parts = max((n for n in splits if cdiv(matrix.outputs, band) * n <= 6 * cores), default=1)
    return Tiling(band, 16, depth, 3, parts, warps=2)


def _unpacking_tiling(
    x: torch.Tensor, matrix: Matrix, is_gated: bool, is_whole: bool, cores: int
) -> Tiling | None:
    """Unpacking keeps a program busy, so with few rows two should share each multiprocessor."""
    (rows, inputs), depth = x.shape, LONGEST_SPAN
    if inputs % depth or group_of(matrix) == 32 and not are_few(x):
        return None
    outputs = matrix.outputs >> is_gated
    splits = [1] if is_whole else [n for n in (1, 2, 4, 8) if inputs % (depth * n) == 0]
    if are_few(x):
        parts = max(n for n in splits if n == 1 or cdiv(outputs, _BAND) * n <= 2 * cores)
        return Tiling(_BAND, max(next_power_of_2(rows), 16), depth, 4, parts)

    def cost(choice: tuple[int, int]) -> float:
        """The waves, times a program's work. Parts also cost their reader."""
        band, parts = choice
        waves = cdiv(cdiv(outputs, band) * cdiv(rows, 128) * parts, cores)
        return waves * (1 if band == _BAND else 1.5 if is_gated else 1.2) * (1 / parts + 0.1)

    band, parts = min(itertools.product((_BAND, 2 * _BAND), splits[:3]), key=cost)
    stages = 3 if is_gated and band > _BAND else 4
    return Tiling(band, 128, depth, stages, parts, warps=band // 16)


def invariant_tiling(x: torch.Tensor, matrix: Matrix, is_gated: bool) -> Tiling:
    """Each sum runs through all its inputs in order, in one program.

    Hopper does that in steps of 32 bytes whatever the tile, so there the tile may follow the work.
    """
    cores, tiling = hopper_multiprocessors(x), None
    if cores and (not matrix.scheme or matrix.scheme.quantizes_inputs):
        tilings: tuple[Tiling, ...] = INVARIANT_GATED_TILINGS if is_gated else INVARIANT_TILINGS
        if matrix.scheme:  # a narrower band takes another instruction, which sums FP8 otherwise
            tilings = tuple(each for each in tilings if each.band >= _BAND)
        tiling = _cheapest(tilings, len(x), matrix.outputs, is_gated, x.element_size(), cores)
    elif cores and group_of(matrix) != 32:
        tiling = _unpacking_tiling(x, matrix, is_gated, True, cores)
    return tiling or plain_tiling(x, matrix, INVARIANT_TOKENS, is_gated)


def large_tiling(x: torch.Tensor, matrix: Matrix, is_gated: bool) -> Tiling:
    tilings = LARGE_GATED_TILINGS if is_gated else LARGE_TILINGS
    cores = chip.of(x.device).multiprocessors
    return _cheapest(tilings, len(x), matrix.outputs, is_gated, x.element_size(), cores)


@functools.lru_cache(64)  # a training pass waits for the host, and its layers ask alike
def _cheapest(
    tilings: tuple[Tiling, ...], rows: int, outputs: int, is_gated: bool, itemsize: int, cores: int
) -> Tiling:
    def cost(tiling: Tiling) -> int:
        """The waves of programs, times the rows that each one loads. Fewer than 64 save nothing."""
        programs = cdiv(outputs >> is_gated, tiling.band) * cdiv(rows, tiling.tokens)
        return cdiv(programs, cores) * max((tiling.band << is_gated) + tiling.tokens, 64)

    best = min(tilings, key=cost)
    return best._replace(depth=best.depth << (itemsize == 1))
