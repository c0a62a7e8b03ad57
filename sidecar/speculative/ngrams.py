"""Drafts from what followed the same tokens before, in this prompt's own text and rollouts."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from sidecar.scheduler.request import Request
from sidecar.speculative.drafts import Draft

_SUFFIX_LENGTHS = (5, 2, 1)  # the longest that has been seen decides
_LONGEST = _SUFFIX_LENGTHS[0]
_FEW_TOKENS = 4
_RECALLED_TOKENS = 8192  # of a prompt's finished outputs, the newest
_ENTRY_TOKENS = 32  # what a kept output costs beside its own tokens
_MAX_INDEXED_TOKENS = 2**19  # of all prompts that are running, at about 300 bytes each


class _Group:
    """The running samples of one prompt. Nothing is indexed until one of them wants a draft."""

    def __init__(self, prompt: array, finished: list[array]) -> None:
        self.members: dict[Request, int] = {}  # and how many of each one's tokens are indexed
        self.num_indexed = 0
        self._prompt, self._next = prompt, dict[int, int]()  # by the hash of a suffix
        self._pending = [(prompt, 0, False), *((each, 0, True) for each in finished)]

    def leave(self, request: Request) -> None:
        self._pending.append((request.tokens, self.members.pop(request), False))

    def catch_up(self, room: int) -> None:
        """Index what is new, or `room` tokens of it."""
        limit, lead = self.num_indexed + room, self._prompt[-_LONGEST:]
        for tokens, start, is_output in self._pending:
            self._index(*((lead + tokens, len(lead)) if is_output else (tokens, start)), limit)
        self._pending.clear()
        for member, start in self.members.items():
            self._index(member.tokens, start, limit)
            self.members[member] = len(member.tokens)

    def continuation(self, tokens: array, size: int) -> list[int]:
        text, drafted = tuple(tokens[-_LONGEST:]), list[int]()
        while len(drafted) < size:
            for length in _SUFFIX_LENGTHS:
                if (token := self._next.get(hash(text[-length:]))) is not None:
                    break
            else:
                break
            drafted.append(token)
            text += (token,)
        return drafted

    def _index(self, tokens: array, start: int, limit: int) -> None:
        end = min(len(tokens), start + limit - self.num_indexed)
        if start >= end:
            return
        self.num_indexed += end - start
        first = max(start - _LONGEST, 0)
        text = tuple(tokens[first:end])
        if end - start <= _FEW_TOKENS:
            for at in range(start - first, len(text)):
                for length in _SUFFIX_LENGTHS:
                    if length <= at:
                        self._next[hash(text[at - length : at])] = text[at]
            return
        for length in _SUFFIX_LENGTHS:  # this keeps the loop over the tokens out of Python
            at = max(start - first, length)
            suffixes = zip(*[text[place:] for place in range(at - length, at)], strict=False)
            self._next.update(zip(map(hash, suffixes), text[at:], strict=False))


class NgramDrafter:
    """Indexes each prompt's samples, and `capacity` tokens of the latest finished outputs."""

    trial_steps, trial_rows = 4, 4

    def __init__(self, capacity: int) -> None:
        self._capacity, self.num_kept = capacity, 0
        self._finished: OrderedDict[bytes, list[array]] = OrderedDict()
        self._groups: dict[bytes, _Group] = {}
        self._keys: dict[Request, bytes] = {}
        self._num_indexed = 0

    def join(self, request: Request) -> None:
        prompt = request.tokens[: request.prompt_len]
        key = self._keys[request] = hashlib.blake2b(prompt, digest_size=16).digest()
        if key not in self._groups:
            self._groups[key] = _Group(prompt, self._finished.get(key, []))
        self._groups[key].members[request] = request.prompt_len

    def leave(self, request: Request) -> None:
        key = self._keys.pop(request)
        (group := self._groups[key]).leave(request)
        if not group.members:
            self._num_indexed -= self._groups.pop(key).num_indexed
        if request.num_generated > 1:
            self._keep(key, request.tokens[request.prompt_len :][:_RECALLED_TOKENS])

    def slots_needed(self, size: int) -> int:
        return 0

    def propose(self, requests: Sequence[Request], pages: object, size: int) -> list[Draft]:
        groups = [self._groups[self._keys[request]] for request in requests]
        for group in dict.fromkeys(groups):
            self._num_indexed -= (before := group.num_indexed)
            group.catch_up(_MAX_INDEXED_TOKENS - self._num_indexed - before)
            self._num_indexed += group.num_indexed
        return [
            Draft.chain(group.continuation(request.tokens, size))
            for request, group in zip(requests, groups, strict=True)
        ]

    def _keep(self, key: bytes, output: array) -> None:
        outputs = self._finished.pop(key, [])
        self.num_kept -= _cost(outputs)
        outputs.append(output)
        while sum(map(len, outputs)) > _RECALLED_TOKENS:
            del outputs[0]
        self._finished[key] = outputs
        self.num_kept += _cost(outputs)
        while self.num_kept > self._capacity:
            self.num_kept -= _cost(self._finished.popitem(last=False)[1])


def _cost(outputs: list[array]) -> int:
    return sum(len(each) + _ENTRY_TOKENS for each in outputs)
