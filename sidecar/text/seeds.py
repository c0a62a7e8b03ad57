"""Derives each sample's random key from the seed, its prompt and its place in the group."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any


def noise_key(source: bytes, sample: int) -> int:
    digest = hashlib.blake2b(b"%b %d" % (source, sample), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def noise_source(seed: int, *contents: Any) -> bytes:
    """`contents` are the buffers that make up a prompt, so that no two prompts share noise."""
    digest = hashlib.blake2b(b"%x " % seed, digest_size=16)
    for each in contents:
        digest.update(each)
    return digest.digest()


def seeds_of_copies(seed: int, prompts: Iterable[Hashable]) -> Iterator[int]:
    """Spread one seed over a batch: a prompt keeps it, and each later copy gets another."""
    seen: Counter[Hashable] = Counter()
    for prompt in prompts:
        yield seed_of_copy(seed, seen[prompt])
        seen[prompt] += 1


def seed_of_copy(seed: int, num_earlier: int) -> int:
    return noise_key(noise_source(seed), num_earlier) if num_earlier else seed
