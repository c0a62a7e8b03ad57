"""Finds out at start whether an unpaged model is causal, and whether its cache can be trusted."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from sidecar.errors import ConfigError
from sidecar.models.agreement import EXACT, agree, error
from sidecar.models.cross_attention import CrossAttendingDecoder
from sidecar.models.meta_model import build_with_weights, in_engines_dtype, refusal
from sidecar.models.transformers_spec import skipped_positions
from sidecar.models.unpaged import Sequence, UnpagedDecoder, UnpagedSpec

_TOKENS, _WINDOW = 12, 3


class TriedDecoder(NamedTuple):
    """A decoder that has passed, and the bytes that a sequence's cache takes."""

    decoder: UnpagedDecoder
    bytes_per_sequence: int = 0
    bytes_per_token: int = 0


@torch.no_grad()
def tried_decoder(spec: UnpagedSpec, weights: Mapping[str, torch.Tensor]) -> TriedDecoder:
    config, like = spec.hf_config, in_engines_dtype(weights)
    module = build_with_weights(config, spec.task.kind, weights)
    ids = (torch.arange(_TOKENS, device=like.device) * 7 + 3) % spec.vocab_size
    try:
        _check_model(module, spec, ids, like.dtype)
    except ConfigError:
        raise
    except Exception as problem:
        raise refusal(config, f"a trial pass raised {problem!r:.300}") from problem
    # After a sampled pad id, these caches would count positions unlike a whole pass.
    sizes = None if skipped_positions(module) else _try_cache(module, ids, like.dtype)
    if sizes and (narrow := _with_narrow_window(spec, weights)):
        sizes = _try_cache(narrow, ids, like.dtype) and sizes
    if spec.vision:
        decoder = CrossAttendingDecoder(module, bool(sizes), spec.vision, weights)
        return TriedDecoder(decoder, *sizes or ())
    return TriedDecoder(UnpagedDecoder(module, has_cache=bool(sizes)), *sizes or ())


def _check_model(module: Any, spec: UnpagedSpec, ids: torch.Tensor, dtype: torch.dtype) -> None:
    config, decoder = spec.hf_config, UnpagedDecoder(module, has_cache=False)
    versions = {name: each._version for name, each in module.named_parameters()}
    expected = decoder.extend(Sequence(ids[:0]), ids, len(ids))
    if any(each._version != versions[name] for name, each in module.named_parameters()):  # RWKV
        raise refusal(config, "its forward pass rescales its weights, which an update would undo")
    if expected.shape[1] != spec.vocab_size:
        raise refusal(config, f"it has {expected.shape[1]} logits, unlike its vocab_size")
    alone = [decoder.extend(Sequence(ids[:0]), ids[:length], 1) for length in (1, 2, 4)]
    is_causal = agree(torch.cat(alone), expected[[0, 1, 3]], dtype)
    # At one length, even rounding is the same, unless experts get other shares of the tokens.
    if not any("expert" in name for name in versions):
        other_end = torch.cat([ids[:4], ids[4:].flip(0) // 2])
        logits = module(input_ids=other_end[None], use_cache=False).logits[0]  # and with no mask
        is_causal &= error(logits[:4], expected[:4]) < EXACT
    if not is_causal:
        raise refusal(config, "it is not causal, as a token's logits depend on later tokens")


def _with_narrow_window(spec: UnpagedSpec, weights: Mapping[str, torch.Tensor]) -> Any:
    """So that a short trial shows if a cache drops keys which the model's mask does not hide."""
    text = (config := copy.deepcopy(spec.hf_config)).get_text_config()
    if not getattr(text, "sliding_window", None):
        return None
    text.sliding_window = _WINDOW
    try:
        return build_with_weights(config, spec.task.kind, weights)
    except RuntimeError:  # its weights have the window's size, so its layers do heed it
        return None


def _try_cache(module: Any, ids: torch.Tensor, dtype: torch.dtype) -> tuple[int, int] | None:
    """The bytes for each sequence and token, if the cache gives the logits of a whole pass."""
    decoder, half = UnpagedDecoder(module, has_cache=True), len(ids) // 2
    short, long = sequences = Sequence(ids[:0]), Sequence(ids[:0])
    try:
        expected = UnpagedDecoder(module, has_cache=False).extend(Sequence(ids[:0]), ids, len(ids))
        decoder.extend(short, ids[:1], 1)
        decoder.extend(long, ids[:half], 1)
        # They take turns, since some models keep a state outside their cache.
        rows = [
            decoder.extend(each, ids[len(each.token_ids), None], 1)
            for _ in range(half)
            for each in sequences
        ]
    except Exception:
        return None
    pairs = (rows[::2], expected[1 : half + 1]), (rows[1::2], expected[half:])
    if short.cache is None or not all(agree(torch.cat(x), y, dtype) for x, y in pairs):
        return None
    less, more = (sum(_sizes(each.cache)) for each in sequences)
    return less, max(more - less, 0) // (half - 1)


def _sizes(held: Any) -> Iterator[int]:
    """The bytes of each tensor within a cache."""
    if isinstance(held, torch.Tensor):
        yield held.nbytes
    elif isinstance(held, list | tuple):
        yield from (size for each in held for size in _sizes(each))
    elif isinstance(held, dict):
        yield from _sizes([*held.values()])
    elif hasattr(held, "__dict__") and not callable(held):
        yield from _sizes(vars(held))
