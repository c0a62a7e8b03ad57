"""What the drafting kernels and their references share.

A request's chain is its latest tokens, and then those guessed to follow. Its last sampled token is
the root. While steps run ahead of the host, only the device knows where the root is.
"""

from typing import NamedTuple

import torch

from sidecar.config import MAX_DRAFT_TOKENS

RING = 256  # tokens of a chain; more than two drafts and a suffix
MAX_SPAN = MAX_DRAFT_TOKENS  # a kernel's lanes, so a power of two
SUFFIX_LENGTHS = (1, 2, 5)  # of an n-gram; the longest that has been seen decides
LONGEST_SUFFIX = SUFFIX_LENGTHS[-1]
# A cell of the n-gram table has a token in its low bits, and above them a check of its suffix.
TOKEN_BITS, CHECK_BITS = 20, 10
MULTIPLIER = 0x5851F42D4C957F2D


class Chains(NamedTuple):
    """Tensors with one row for each request slot."""

    tokens: torch.Tensor  # [request slot, RING] int32, by position; -1 before a sequence starts
    roots: torch.Tensor  # [request slot] int32, a position


class Spans(NamedTuple):
    """For each request, the adjacent rows that it has in a step."""

    req_slots: torch.Tensor
    firsts: torch.Tensor
    counts: torch.Tensor
    offsets: torch.Tensor  # of the first row's position from the root
    table_starts: torch.Tensor  # of its pages in the flattened page table


class Ngrams(NamedTuple):
    """A hash table from a suffix, under one prompt, to a token that has followed it."""

    table: torch.Tensor  # int32, a power of two long; a new entry replaces the one in its cell
    salts: torch.Tensor  # [request slot] int64, the hash of its prompt
    indexed: torch.Tensor  # [request slot] int32, the last position that is in the table
