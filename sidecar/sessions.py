"""Multi-turn requests that keep exact token ids. Their KV is left to the radix cache."""

import threading
import uuid
from array import array
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from sidecar.errors import EngineStateError, RequestError
from sidecar.options import parse_options

MAX_SESSIONS = 16_384
MAX_TURNS = 4096  # in one session, over all its branches
MAX_ID_LENGTH = 256


class SessionParams(msgspec.Struct, kw_only=True):
    id: str
    rid: str | None = None  # the turn to go on from
    offset: Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)] = 0
    replace: bool = False
    drop_previous_output: bool = False


@dataclass(eq=False)
class _Turn:
    """It holds only what it added, so that a session's memory grows as its tokens do."""

    parent: "_Turn | None"
    num_inherited: int
    added: array  # the new part of the prompt, and the output
    prompt_len: int

    def tokens(self) -> array:
        tokens = array("i")
        for turn in reversed(self.lineage()):
            tokens[turn.num_inherited :] = turn.added
        return tokens

    def lineage(self) -> list["_Turn"]:
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns


@dataclass(eq=False)
class Branch:
    """Where a new turn joins its session."""

    history: array
    parent: _Turn | None
    turns: dict[str, _Turn]  # the session's, by rid
    replaced: dict[str, _Turn]


class Sessions:
    def __init__(self) -> None:
        self._sessions: dict[str, dict[str, _Turn]] = {}
        self._lock = threading.Lock()

    def open(self, session_id: Any) -> str | None:
        """None if the id is taken."""
        session_id = uuid.uuid4().hex if session_id is None else session_id
        if not (isinstance(session_id, str) and 0 < len(session_id) <= MAX_ID_LENGTH):
            raise RequestError(f"session_id must be a string of 1 to {MAX_ID_LENGTH} characters")
        with self._lock:
            if session_id in self._sessions:
                return None
            if len(self._sessions) >= MAX_SESSIONS:
                raise EngineStateError(f"{MAX_SESSIONS} sessions are open; close some first")
            self._sessions[session_id] = {}
        return session_id

    def close(self, session_id: Any) -> None:
        with self._lock:
            self._turns(session_id)
            del self._sessions[session_id]

    def branch(self, given: Any, rids: list[str]) -> Branch:
        """For the samples named `rids`. Nothing changes until one of them is recorded."""
        if not isinstance(given, dict):
            raise RequestError(f"session_params must be a dict, not {type(given).__name__}")
        params = parse_options(given, SessionParams, "session parameter", RequestError)
        with self._lock:
            turns = dict(live := self._turns(params.id))
        if params.rid is not None and params.rid not in turns:
            raise RequestError(f"the session has no finished turn with the rid {params.rid!r:.80}")
        parent = None if params.rid is None else turns[params.rid]
        replaced = _descendants(turns, parent) if params.replace else {}
        if len(turns) - len(replaced) + len(rids) > MAX_TURNS:
            raise RequestError(f"a session holds at most {MAX_TURNS} turns; pass replace=True")
        if taken := set(rids) & turns.keys() - set(replaced):
            raise RequestError(f"rid {taken.pop()!r:.80} names an earlier turn of the session")
        return Branch(_history(parent, params), parent, live, replaced)

    def record(self, branch: Branch, rid: str, prompt: array, output_ids: list[int]) -> None:
        inherited = len(branch.history)
        added = prompt[inherited:] + array("i", output_ids)
        with self._lock:
            while branch.replaced:
                name, turn = branch.replaced.popitem()
                if branch.turns.get(name) is turn:  # a new turn may have taken its name
                    del branch.turns[name]
            branch.turns[rid] = _Turn(
                branch.parent, min(inherited, len(prompt)), added, len(prompt)
            )

    def _turns(self, session_id: Any) -> dict[str, _Turn]:
        if not (isinstance(session_id, str) and session_id in self._sessions):
            raise RequestError(f"there is no open session with the id {session_id!r:.80}")
        return self._sessions[session_id]


def _descendants(turns: dict[str, _Turn], ancestor: _Turn | None) -> dict[str, _Turn]:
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
    if abs(params.offset) > len(tokens):
        raise RequestError(f"offset is {params.offset}, and the session has {len(tokens)} tokens")
    return tokens[: params.offset or None]
