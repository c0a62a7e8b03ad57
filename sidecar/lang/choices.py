"""The ways in which `select` ranks its choices. The highest rank wins."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

Logprobs = Sequence[Sequence[float]]  # for each choice, those of its tokens
# From the choices' logprobs after the context, and a way to get theirs without it.
ChoicesMethod = Callable[[Logprobs, Callable[[], Logprobs]], Sequence[Any]]


def token_length_normalized(given: Logprobs, alone: Callable[[], Logprobs]) -> list[float]:
    """The mean logprob."""
    return [fmean(each) for each in given]


def greedy_token_selection(given: Logprobs, alone: Callable[[], Logprobs]) -> list[list[float]]:
    """The first token decides, then the second. A short choice goes on with its mean."""
    longest = max(map(len, given))
    return [[*each, *[fmean(each)] * (longest - len(each))] for each in given]


def unconditional_likelihood_normalized(
    given: Logprobs, alone: Callable[[], Logprobs]
) -> list[float]:
    """How much the context raises the mean logprob."""
    return [fmean(ours) - fmean(theirs) for ours, theirs in zip(given, alone(), strict=True)]
