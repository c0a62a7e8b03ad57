"""The texts that n-gram drafts come from: each prompt, its samples, and its earlier rollouts."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from sidecar.kernels.chains import LONGEST_SUFFIX
from sidecar.scheduler.request import Request

_RECALLED_TOKENS = 8192  # of a prompt's finished outputs, the newest
_ENTRY_TOKENS = 32  # what a kept output costs beside its own tokens
_NOTHING = array("i", [-1] * LONGEST_SUFFIX)


class _Group:
    """The unfinished samples of one prompt."""

    def __init__(self, prompt: array) -> None:
        self.prompt = prompt
        self.members: dict[Request, int] = {}  # and how many of each one's tokens have been read
        self.unread: list[array] | None = None  # of those that left; None if nothing was read


class NgramCorpus:
    """Keeps `capacity` tokens of the latest finished outputs, on the host."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._num_kept = capacity, 0
        self._finished: OrderedDict[int, list[array]] = OrderedDict()
        self._groups: dict[int, _Group] = {}
        self.salts: dict[Request, int] = {}  # the hash of each one's prompt, which is never 0

    def join(self, request: Request) -> None:
        prompt = request.tokens[: request.prompt_len]
        digest = hashlib.blake2b(prompt, digest_size=8).digest()
        salt = self.salts[request] = int.from_bytes(digest, "little", signed=True) | 1
        self._groups.setdefault(salt, _Group(prompt)).members[request] = request.prompt_len

    def leave(self, request: Request) -> None:
        group = self._groups[salt := self.salts.pop(request)]
        start = group.members.pop(request)
        if not group.members:
            del self._groups[salt]
        elif group.unread is not None:
            group.unread.append(_from(request.tokens, start))
            del group.unread[:-64]  # a prompt may stay for ever, with no draft wanted
        if request.num_generated > 1:
            self._keep(salt, request.tokens[request.prompt_len :][:_RECALLED_TOKENS])

    def read(self, requests: Sequence[Request]) -> Iterator[tuple[int, array]]:
        """What is new under these requests' prompts. Each text starts with a suffix before that."""
        for salt in dict.fromkeys(self.salts[each] for each in requests):
            group = self._groups[salt]
            if (texts := group.unread) is None:
                end = _from(group.prompt, len(group.prompt))
                outputs = self._finished.get(salt, [])
                texts = [_from(group.prompt, 0), *(end + each for each in outputs)]
            group.unread = []
            for member, start in group.members.items():
                texts.append(_from(member.tokens, start))
                group.members[member] = len(member.tokens)
            yield from ((salt, each) for each in texts)

    def rewind(self) -> None:
        """Have everything read again."""
        for group in self._groups.values():
            group.members = {each: each.prompt_len for each in group.members}
            group.unread = None

    def _keep(self, salt: int, output: array) -> None:
        outputs = self._finished.pop(salt, [])
        self._num_kept -= _cost(outputs)
        outputs.append(output)
        while sum(map(len, outputs)) > _RECALLED_TOKENS:
            del outputs[0]
        self._finished[salt] = outputs
        self._num_kept += _cost(outputs)
        while self._num_kept > self._capacity:
            self._num_kept -= _cost(self._finished.popitem(last=False)[1])


def _from(tokens: array, start: int) -> array:
    return _NOTHING[start:] + tokens[max(start - LONGEST_SUFFIX, 0) :]


def _cost(outputs: list[array]) -> int:
    return sum(len(each) + _ENTRY_TOKENS for each in outputs)
