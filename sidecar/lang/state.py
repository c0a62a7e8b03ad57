"""A program's state, which runs the steps added to it and keeps their results, and its forks."""

import asyncio
import copy
import hashlib
import threading
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, partialmethod
from typing import Any, Self

from sidecar.client.loop import from_any_thread
from sidecar.errors import EngineStateError, RequestError, suggest
from sidecar.lang.expressions import Begin, End, Expression, Gen, Select, Step, steps_of, turn
from sidecar.lang.tokens import Trajectory
from sidecar.lang.transcript import Backend, Transcript

MAX_FORKS = 4096  # of one run, each of which may take a thread


@dataclass
class Run:
    """What a program's state and its forks share."""

    backend: Backend
    params: dict[str, Any]
    is_streamed: bool
    cancelled: threading.Event
    forks: list["State"] = field(default_factory=list)
    loop_thread: threading.Thread | None = None  # while an async program runs on it


def derive_seed(seed: int | None, *place: object) -> int | None:
    if seed is None:
        return None
    return int.from_bytes(hashlib.blake2b(repr((seed, *place)).encode(), digest_size=7).digest())


class State:
    """The conversation and the variables of one run of a program.

    A plain program's own state runs each step at once. A fork runs them on a thread, and its reads
    wait. So does an async program's, which awaits it, as a read must not block the event loop.
    """

    def __init__(self, run: Run, transcript: Transcript, seed: int | None) -> None:
        self._run, self._transcript, self._seed = run, transcript, seed
        self._variables: dict[str, Any] = {}
        self._meta_infos: dict[str, dict[str, Any]] = {}
        self._assigned: dict[str, None] = {}  # the names that were set here, and not inherited
        self._gathered: set[str] = set()  # the names whose values a join has set
        self._changed = threading.Condition()
        self._num_seeds = 0
        self._is_deferred = False
        self._pending: deque[Callable[[], None]] = deque()  # it has a thread while it has any
        self._needs_await = False  # since a sample was added, however far that has come
        self._wakers: list[Callable[[], None]] = []  # of the tasks that await it
        self._is_open = False  # for the caller of a streamed program, while that runs
        # A streamed gen's name and text, in a list that the clone of `_stream` shares.
        self._sampling: list[tuple[str | None, str]] = [(None, "")]
        self._error: BaseException | None = None
        self._is_error_seen = False
        self._ret_value: Any = None
        self._program_thread: threading.Thread | None = None  # of a streamed run

    def __iadd__(self, added: Expression | str) -> Self:
        for step in steps_of(added):
            self._needs_await |= self._is_on_loop and isinstance(step, Gen | Select)
            self._submit(partial(self._run_step, step))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        """`sync` for an async program."""
        yield from self._drained().__await__()
        self.sync()
        return self

    def __getitem__(self, name: str) -> Any:
        self._wait(lambda: self._is_open and name in self._variables)
        if name not in self._variables:
            raise KeyError(f"the state has no variable {name!r}{suggest(name, self._variables)}")
        return self._variables[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._submit(partial(self._assign, name, value))

    def __contains__(self, name: str) -> bool:
        self.sync()
        return name in self._variables

    get_var, set_var = __getitem__, __setitem__

    @property
    def ret_value(self) -> Any:
        """What the program returned. Like any read, it waits, and raises if the program failed."""
        self.sync()
        return self._ret_value

    def get_meta_info(self, name: str) -> dict[str, Any] | None:
        """The `meta_info` of the reply that made the variable."""
        self[name]
        return self._meta_infos.get(name)

    def text(self) -> str:
        """All of the conversation so far, as text."""
        self.sync()
        return self._transcript.text + self._transcript.closing

    def messages(self) -> list[dict[str, Any]]:
        """The turns so far, each a dict with `role` and `content`."""
        self.sync()
        messages = self._transcript.messages
        return [each.as_dict(lambda data: {"type": "image", "image": data}) for each in messages]

    def trajectory(self) -> Trajectory:
        """The exact tokens, which of them the policy sampled, and their logprobs and versions."""
        self.sync()
        return self._run.backend.trajectory(self._transcript)

    def sync(self) -> None:
        """Wait for all that was added, and raise if any of it failed."""
        self._wait(lambda: False)

    def error(self) -> BaseException | None:
        """Wait for the run, and return what it raised, or None."""
        self._require_awaited()
        with self._changed:
            self._changed.wait_for(self._is_idle)
            self._is_error_seen = self._error is not None
            return self._error

    def _turn(self, role: str, content: Expression | str | None = None) -> Any:
        """Add a turn, or without content, return a `with` block for one."""
        if content is None:
            return self._open_turn(role)
        self.__iadd__(turn(role, content))

    system, user = partialmethod(_turn, "system"), partialmethod(_turn, "user")
    assistant = partialmethod(_turn, "assistant")

    @contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """Keep the text that the block adds as a variable."""
        start = len(self.text())
        yield
        self[name] = self.text()[start:]

    def fork(self, size: int = 1) -> "Forks":
        """Copies that go on side by side. The engine keeps what they share once."""
        if not (isinstance(size, int) and 0 < size <= MAX_FORKS - len(self._run.forks)):
            raise RequestError(f"a run takes from 1 to {MAX_FORKS} forks in all, not {size!r:.20}")
        self.sync()
        states = [State(self._run, self._transcript.copy(), self._next_seed()) for _ in range(size)]
        for each in states:
            each._variables, each._meta_infos = dict(self._variables), dict(self._meta_infos)
            each._is_deferred, each._gathered = True, {*self._gathered}
        self._run.forks += states
        return Forks(self, states)

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The new text of a streamed run as it comes: all of it, or that of one variable."""
        shown, is_last = "", False

        def current() -> tuple[str, bool]:
            (name, sampled), transcript = self._sampling[0], self._transcript
            if var_name is None:
                is_over = self._is_idle()
                return transcript.text + (transcript.closing if is_over else sampled), is_over
            if var_name in self._variables:
                return self._variables[var_name], True
            return sampled if name == var_name else "", self._is_idle()

        while not is_last:
            with self._changed:
                while (now := current()) == (shown, False):
                    self._changed.wait()
            text, is_last = now
            if text[len(shown) :]:
                yield text[len(shown) :]
            shown = text
        self.sync() if var_name is None else self[var_name]

    async def text_async_iter(self, var_name: str | None = None) -> AsyncIterator[str]:
        """`text_iter` for asyncio."""
        pieces = self.text_iter(var_name)
        while piece := await asyncio.to_thread(next, pieces, ""):
            yield piece

    def _stream(self, body: Callable[["State"], Any]) -> None:
        """Start a program. It gets a copy with the same contents, whose reads never wait for it."""

        def run() -> None:
            clone._execute(body)
            with self._changed:
                self._ret_value, self._error = clone._ret_value, clone._error
                self._num_seeds, self._is_open = clone._num_seeds, False
                self._changed.notify_all()

        clone, self._is_open = copy.copy(self), True
        self._program_thread = threading.Thread(target=run, name="sidecar-program", daemon=True)
        self._program_thread.start()

    def _execute(self, body: Callable[["State"], Any]) -> None:
        """Run a program on this thread. A fork's error that it has not seen is its own."""
        try:
            self._ret_value = body(self)
            if asyncio.iscoroutine(self._ret_value):  # none of its steps has run
                self._ret_value.close()
                raise RequestError("a program that returns a coroutine must be an `async def`")
            for each in self._run.forks:
                if not each._is_error_seen:
                    each.sync()
        except BaseException as problem:
            self._fail(problem)
        self._run.forks.clear()

    async def _async_body(self, body: Callable[["State"], Awaitable[Any]]) -> Any:
        """Run an async program on this loop, up to the end of all that it and its forks added."""
        self._is_deferred, self._run.loop_thread = True, threading.current_thread()
        try:
            result = await body(self)
            await self
            for each in self._run.forks:
                if not each._is_error_seen:
                    await each
            return result
        except BaseException as problem:
            self._fail(problem)
            raise
        finally:
            self._is_deferred, self._run.loop_thread = False, None

    def _fail(self, problem: BaseException) -> None:
        self._error = problem
        for each in self._run.forks:  # so that they start nothing new
            each._error = each._error or (problem if each._pending else None)

    async def _drained(self) -> None:
        while True:
            with self._changed:
                if not self._pending:
                    break
                is_drained = asyncio.Event()
                self._wakers.append(from_any_thread(is_drained.set))
            await is_drained.wait()
        self._needs_await = False

    @property
    def _is_on_loop(self) -> bool:
        return self._run.loop_thread is threading.current_thread()

    def _require_awaited(self) -> None:
        if self._needs_await and self._is_on_loop:
            raise RequestError(
                "in an async program, `await s` after adding a gen or a select, and then read s"
            )

    @contextmanager
    def _open_turn(self, role: str) -> Iterator[None]:
        self.__iadd__(Expression((Begin(role),)))
        yield
        self.__iadd__(Expression((End(role),)))

    def _submit(self, action: Callable[[], None]) -> None:
        if not self._is_deferred:
            action()
            return self._notify()
        with self._changed:
            if not self._pending:
                threading.Thread(target=self._work, name="sidecar-fork", daemon=True).start()
            self._pending.append(action)

    def _work(self) -> None:
        with self._changed:
            action = self._pending[0] if self._pending else None
        while action:
            try:
                if not self._error:
                    action()
            except BaseException as problem:
                self._error = self._error or problem
            with self._changed:
                self._pending.popleft()
                action = self._pending[0] if self._pending else None
                while self._wakers and not action:
                    self._wakers.pop()()
                self._changed.notify_all()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _is_idle(self) -> bool:
        is_awaited = self._is_open and threading.current_thread() is not self._program_thread
        return not (self._pending or is_awaited)

    def _wait(self, is_enough: Callable[[], bool]) -> None:
        self._require_awaited()
        with self._changed:
            self._changed.wait_for(lambda: is_enough() or self._is_idle())
            if self._error:
                self._is_error_seen = True
                raise self._error

    def _run_step(self, step: Step) -> None:
        run, transcript = self._run, self._transcript
        if not isinstance(step, Gen | Select):
            with self._changed:
                return transcript.add(step)
        if run.cancelled.is_set():
            raise EngineStateError("the program's caller has left")
        with self._changed:
            transcript.close_turn()
        if isinstance(step, Select):
            output = run.backend.select(transcript, step)
        else:
            on_text = partial(self._show, step.name) if run.is_streamed else None
            output = run.backend.generate(transcript, self._params_of(step), on_text)
        with self._changed:
            transcript.add(output.text if isinstance(step, Select) else output)
            self._sampling[0] = None, ""
            if step.name is not None:
                self._assign(step.name, output.text)
                self._meta_infos[step.name] = output.meta_info

    def _assign(self, name: str, value: Any) -> None:
        self._variables[name], self._assigned[name] = value, None
        self._gathered.discard(name)

    def _params_of(self, step: Gen) -> dict[str, Any]:
        params = self._run.params | step.params
        given = [each.get("stop_token_ids", ()) for each in (self._run.params, step.params)]
        if not all(isinstance(each, Iterable) for each in given):
            raise RequestError("stop_token_ids must be a list of token ids")
        if stops := [token for each in given for token in each]:
            params["stop_token_ids"] = stops
        seed = self._next_seed()
        return params if seed is None else params | {"sampling_seed": seed}

    def _next_seed(self) -> int | None:
        self._num_seeds += 1
        return derive_seed(self._seed, self._num_seeds)

    def _show(self, name: str | None, text: str) -> None:
        self._sampling[0] = name, text
        self._notify()


class Forks(Sequence[State]):
    """The states that `fork` returns, which can be added to together and joined."""

    def __init__(self, parent: State, states: list[State]) -> None:
        self._parent, self._states = parent, states
        self._num_joined = [len(parent._transcript.pieces)] * len(states)  # of each fork's pieces

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, index: Any) -> Any:
        return self._states[index]

    def __await__(self) -> Generator[Any, None, Self]:
        """Wait for them all. A fork's error comes when that fork is read, or joined."""
        for each in self._states:
            yield from each._drained().__await__()
        return self

    def __setitem__(self, index: int, state: State) -> None:
        """Only so that `forks[i] += ...` works."""
        if state is not self._states[index]:
            raise RequestError("a fork cannot be replaced")

    def __iadd__(self, added: Any) -> Self:
        """The same for all, a list with an entry for each, or a function of a fork's index."""
        if not isinstance(added, list | tuple):
            added = [added(index) if callable(added) else added for index in range(len(self))]
        if len(added) != len(self):
            raise RequestError(f"{len(added)} entries were added to {len(self)} forks")
        for state, entry in zip(self._states, added, strict=True):
            state += entry
        return self

    def join(self, mode: str = "gather_variable") -> None:
        """Give the parent the forks' variables as lists, or append what each has added since."""
        parent = self._parent
        if mode not in ("gather_variable", "concate_and_append"):
            raise RequestError(
                f"mode is 'gather_variable' or 'concate_and_append', not {mode!r:.40}"
            )
        for each in (parent, *self._states):
            each.sync()
        with parent._changed:
            if mode == "concate_and_append":
                self._append()
            else:
                self._gather()
            parent._changed.notify_all()

    def _append(self) -> None:
        for index, each in enumerate(self._states):
            for piece in each._transcript.pieces[self._num_joined[index] :]:
                self._parent._transcript.add(piece)
            self._num_joined[index] = len(each._transcript.pieces)

    def _gather(self) -> None:
        """It replaces what an earlier join has set. As in SGLang, the parent's own values stay."""
        parent, lists = self._parent, dict[str, list[Any]]()
        for each in self._states:
            for name in each._assigned:
                lists.setdefault(name, []).append(each._variables[name])
        for name, values in lists.items():
            if name in parent._gathered or name not in parent._variables:
                parent._assign(name, values)
                parent._gathered.add(name)
