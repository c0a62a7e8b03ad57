"""Multi-turn requests that keep exact token ids. Their KV is left to the radix cache."""

import threading
import uuid
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sidecar.errors import EngineStateError, RequestError, name_some
from sidecar.protocol.control import OpenSession, SessionCall
from sidecar.protocol.generate import SessionParams
from sidecar.protocol.parsing import parse_options
from sidecar.text.continuation import trailing_space

MAX_SESSIONS = 16_384
MAX_TURNS = 4096  # in one session, over all its branches
MAX_TURNS_IN_ALL = 2**20
MAX_TOKENS_IN_ALL = 2**28  # which take 1 GiB
MAX_ID_LENGTH = 256


@dataclass(eq=False)
class _Turn:
    """A finished sample. It holds only what it added, so memory grows as the tokens do."""

    parent: "_Turn | None"
    num_inherited: int
    added: array  # the new part of the prompt, and the output
    prompt_len: int
    gap: str  # the white space that the prompt's text ended with

    def tokens(self) -> array:
        lineage, tokens = [self], array("i")
        while parent := lineage[-1].parent:
            lineage.append(parent)
        for turn in reversed(lineage):
            tokens[turn.num_inherited :] = turn.added
        return tokens


_Turns = dict[str, _Turn]  # by rid


@dataclass(eq=False)
class Branch:
    """Where a new turn joins its session."""

    history: array
    gap: str  # the white space that the history's text ended with, which its ids may lack
    next_gap: str  # the same, with the new part of the prompt
    parent: _Turn | None
    session_id: str
    turns: _Turns  # the session's own; one that is opened later under its id has others
    replaced: _Turns

    @property
    def past(self) -> tuple[array, str] | None:
        return (self.history, self.gap) if self.history else None


class Sessions:
    """The open sessions. At a limit, what is new is refused, and nothing old is dropped."""

    def __init__(self) -> None:
        self._sessions: dict[str, _Turns] = {}
        self._num_turns = self._num_tokens = 0
        self._lock = threading.Lock()

    def call(self, call: SessionCall) -> Any:
        return (self._open if isinstance(call, OpenSession) else self._close)(call.session_id)

    def _open(self, session_id: Any) -> str | None:
        """None if the id is taken."""
        session_id = uuid.uuid4().hex if session_id is None else session_id
        if not (isinstance(session_id, str) and 0 < len(session_id) <= MAX_ID_LENGTH):
            raise RequestError(f"session_id must be a string of 1 to {MAX_ID_LENGTH} characters")
        with self._lock:
            if session_id in self._sessions:
                return None
            if len(self._sessions) >= MAX_SESSIONS:
                raise self._full(f"{MAX_SESSIONS} sessions are open")
            self._sessions[session_id] = {}
        return session_id

    def _close(self, session_id: Any) -> None:
        with self._lock:
            for rid in [*(turns := self._find(session_id))]:
                self._drop(turns, rid)
            del self._sessions[session_id]

    def branches(
        self, all_given: list[Any], all_rids: list[list[str]], parts: list[Any]
    ) -> Iterator[Branch | None]:
        """For each prompt of a call, given its samples' rids and its new text or ids.

        Nothing changes until a sample is recorded.
        """
        num_new: Counter[str] = Counter()
        total = 0
        for given, rids, part in zip(all_given, all_rids, parts, strict=True):
            branch = None if given is None else self._branch(given, rids, part)
            if branch:
                num_new[branch.session_id] += len(rids)
                total += len(rids)
                self._check_room(branch, num_new[branch.session_id], total)
            yield branch

    def record(self, branch: Branch, rid: str, prompt: array, output_ids: list[int]) -> None:
        inherited, turns = len(branch.history), branch.turns
        added = prompt[inherited:] + array("i", output_ids)
        turn = _Turn(
            branch.parent, min(inherited, len(prompt)), added, len(prompt), branch.next_gap
        )
        with self._lock:
            while branch.replaced:
                name, old = branch.replaced.popitem()
                if turns.get(name) is old:  # a new turn may have taken its name
                    self._drop(turns, name)
            if self._sessions.get(branch.session_id) is turns:
                self._drop(turns, rid)
                turns[rid] = turn
                self._num_turns += 1
                self._num_tokens += len(added)

    def _branch(self, given: Any, rids: list[str], part: Any) -> Branch:
        if not isinstance(given, dict):
            raise RequestError(f"session_params must be a dict, not {type(given).__name__}")
        params = parse_options(given, SessionParams, "session parameter", RequestError)
        with self._lock:
            turns = dict(own := self._find(params.id))
        if params.rid is not None and params.rid not in turns:
            raise RequestError(f"the session has no finished turn with the rid {params.rid!r:.80}")
        parent = None if params.rid is None else turns[params.rid]
        replaced = _descendants(turns, parent) if params.replace else {}
        for rid in rids:
            if rid in turns and rid not in replaced:
                raise RequestError(f"rid {rid!r:.80} names an earlier turn of the session")
        history = _history(parent, params)
        gap = parent.gap if parent and len(history) == parent.prompt_len else ""
        next_gap = trailing_space(part or gap) if isinstance(part, str) else ""
        return Branch(history, gap, next_gap, parent, params.id, own, replaced)

    def _check_room(self, branch: Branch, num_new_here: int, num_new: int) -> None:
        if len(branch.turns) - len(branch.replaced) + num_new_here > MAX_TURNS:
            raise RequestError(f"a session holds at most {MAX_TURNS} turns; pass replace=True")
        num_freed = sum(len(each.added) for each in branch.replaced.values())
        with self._lock:
            if self._num_turns - len(branch.replaced) + num_new > MAX_TURNS_IN_ALL:
                raise self._full(f"the open sessions hold at most {MAX_TURNS_IN_ALL} turns")
            if self._num_tokens - num_freed >= MAX_TOKENS_IN_ALL:
                raise self._full(f"the open sessions hold {MAX_TOKENS_IN_ALL} tokens")

    def _full(self, problem: str) -> EngineStateError:
        return EngineStateError(
            f"{problem}; close some first. From the oldest on, they are {name_some(self._sessions)}"
        )

    def _drop(self, turns: _Turns, rid: str) -> None:
        if turn := turns.pop(rid, None):
            self._num_turns -= 1
            self._num_tokens -= len(turn.added)

    def _find(self, session_id: Any) -> _Turns:
        if not (isinstance(session_id, str) and session_id in self._sessions):
            raise RequestError(f"there is no open session with the id {session_id!r:.80}")
        return self._sessions[session_id]


def _descendants(turns: _Turns, ancestor: _Turn | None) -> _Turns:
    """A turn is recorded after its parent."""
    family, found = {ancestor}, {}
    for rid, turn in turns.items():
        if ancestor is None or turn.parent in family:
            family.add(turn)
            found[rid] = turn
    return found


def _history(parent: _Turn | None, params: SessionParams) -> array:
    tokens = parent.tokens() if parent else array("i")
    if parent and params.drop_previous_output:
        del tokens[parent.prompt_len :]
    if abs(params.offset) > len(tokens) and params.offset != -1:  # sent with a first turn too
        raise RequestError(f"offset is {params.offset}, and the session has {len(tokens)} tokens")
    return tokens[: params.offset or None]
