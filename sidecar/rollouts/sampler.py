"""Keeps an engine busy with a dataset's rows, and hands out their groups step by step."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, Unpack

import torch

from sidecar.client.loop import LoopThread
from sidecar.errors import ConfigError, EngineStateError, RequestError, SidecarError
from sidecar.interface import EngineInterface
from sidecar.lang import Program
from sidecar.notices import warn
from sidecar.protocol.generate import GenerateOptions
from sidecar.rollouts.attempt import Attempt, Reward
from sidecar.rollouts.group import Group
from sidecar.rollouts.rows import RowReader
from sidecar.rollouts.sampling import RowSampler
from sidecar.tensor_parallel.lockstep.backend import LockstepBackend

MAX_GROUPS = 65_536  # under way at once


class GroupSampler:
    """Samples a group for each row, and yields those that `keep` accepts. It is for one thread.

    Each row is yielded, dropped by `keep`, or refused with an error, exactly once. Until then it
    is pending, also in a saved state. No group is yielded over `max_staleness` updates after its
    start.
    """

    def __init__(
        self,
        engine: EngineInterface,
        rows: Iterable[Any],
        sampling_params: Mapping[str, Any] | None = None,
        *,
        reward: Reward | None = None,
        keep: Callable[[Group], bool] | None = None,
        max_staleness: int = 0,
        max_dropped: int = 1024,
        program: Program | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> None:
        _check_engine(engine)
        for name, function in (("reward", reward), ("keep", keep)):
            if not (function is None or callable(function)):
                raise ConfigError(f"{name} must be a function, not {function!r:.60}", name)
        if inspect.iscoroutinefunction(keep):  # its result would always be true
            raise ConfigError("keep must be a plain function; only reward may be async", "keep")
        self._engine, self._reward, self._keep = engine, reward, keep
        self._max_staleness = _integer("max_staleness", max_staleness, 0)
        self._max_dropped = _integer("max_dropped", max_dropped, 1)
        self._sampler = RowSampler(
            engine, sampling_params, program, chat_template_kwargs or {}, options
        )
        self._reader = RowReader(rows)
        self._pending: dict[int, Any] = {}  # rows, by their index
        self._attempts: dict[int, Attempt] = {}  # for those of them that are under way, or finished
        self._num_updates, self._version = 0, engine.get_server_info()["weight_version"]
        self._is_updating = self._has_paused = self._is_closed = False
        self._totals = defaultdict[str, float](int)  # since the last `stats`
        self._loop, self._wakes = LoopThread(survives_forks=False), SimpleQueue[None]()

    def groups(self, count: int, oversample: int = 0) -> Iterator[Group]:
        """Yield `count` groups as they finish, with `oversample` more under way beside them.

        Those stay under way for the next call. It yields fewer only if the rows run out, or once
        `keep` has dropped `max_dropped` in a row.
        """
        return self._deliver(*_sizes(count, oversample), None)

    def take(self, count: int, oversample: int = 0) -> list[Group]:
        """`groups` as a list, in the rows' order. If it raises, all of them are still pending."""
        taken: dict[Attempt, Group] = {}
        try:
            groups = self._deliver(*_sizes(count, oversample), taken)
            return sorted(groups, key=lambda group: group.index)
        except BaseException:
            self._pending |= {each.index: each.row for each in taken}
            self._attempts |= {each.index: each for each in taken}
            for each in taken.values():
                self._count(each, "groups", -1)
            raise

    @contextmanager
    def handover(self, model: torch.nn.Module) -> Iterator[None]:
        """`engine.handover`, across which unfinished samples keep their tokens."""
        with self.updating(), self._engine.handover(model):
            yield

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Pause the engine, for one update of its weights by any means.

        Unfinished samples then go on from their tokens, whose KV is computed again.
        """
        self._require_usable()
        self._ask_engine()
        self._has_paused = self._is_updating = True
        try:
            self._engine.pause_generation("retract")
            self._count_update()
            yield
            self._version = self._engine.get_server_info()["weight_version"]
        except BaseException:
            with suppress(SidecarError):  # a released engine stays paused, and loses nothing
                self._continue()
            raise
        finally:
            self._is_updating = False
        self._continue()

    def stats(self) -> dict[str, float]:
        """Counts of groups since the last call, and the mean reward, with that of dropped ones."""
        totals, self._totals = self._totals, defaultdict(int)
        counts = {name: totals[name] for name in ("groups", "dropped_groups", "restarted_groups")}
        mean = {"mean_reward": totals["reward"] / totals["rewards"]} if totals["rewards"] else {}
        return counts | {"pending_rows": len(self._pending)} | mean

    def state_dict(self) -> dict[str, Any]:
        """The place in the rows, as plain JSON values. Pending rows start anew after a load."""
        return self._reader.save(self._pending)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. The sampler must be new, and have the same rows."""
        self._require_usable()
        if self._reader.num_read:
            raise EngineStateError("this sampler has read rows; load the state into a new one")
        try:
            self._pending = self._reader.load(state)
        except BaseException:
            if self._reader.num_read:  # it would go on without those
                self.close()
            raise

    def close(self) -> None:
        """End the unfinished samples, and leave the engine running. Their rows stay pending."""
        if not self._is_closed:
            self._is_closed = True
            self._give_up([*self._attempts.values()])
            self._loop.run(asyncio.sleep(0))  # which waits for the work that was given up
            self._loop.close()
            with suppress(SidecarError):
                self._continue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deliver(
        self, count: int, oversample: int, taken: dict[Attempt, Group] | None
    ) -> Iterator[Group]:
        """Without `taken`, the caller runs between two groups, and may update the weights."""
        num_dropped = 0
        self._go_on()
        while count and (finished := self._wait_for_finished(count, oversample)):
            num_updates = self._num_updates
            for attempt in finished:
                if self._num_updates != num_updates or attempt.index not in self._attempts:
                    break
                with self._blaming(attempt):
                    group = attempt.group(num_updates)
                    is_kept = self._keep is None or self._keep(group)
                self._count(group, "groups" if is_kept else "dropped_groups", 1)
                if is_kept and taken is not None:
                    taken[attempt] = group
                self._settle(attempt)
                if is_kept:
                    count, num_dropped = count - 1, 0
                    yield group
                    if count and taken is None:
                        self._go_on()
                elif (num_dropped := num_dropped + 1) < self._max_dropped:
                    self._start_up_to(count + oversample)
                else:
                    warn(f"keep has dropped {num_dropped} groups in a row, so the batch ends")
                    return

    def _go_on(self) -> None:
        self._require_usable()
        self._continue()
        if self._ask_engine()["is_paused"]:
            warn("the engine is paused, and the sampler waits for continue_generation()")

    def _wait_for_finished(self, count: int, oversample: int) -> list[Attempt]:
        """Groups that may all take one of `count` places. There are none if no row is left."""
        while True:
            while not self._wakes.empty():
                self._wakes.get()
            self._raise_first_error()
            self._start_up_to(count + oversample)
            if (finished := self._with_places(count)) or not self._attempts:
                return finished
            self._wakes.get()
            self._ask_engine()

    def _with_places(self, count: int) -> list[Attempt]:
        """Groups that another update would make too stale have their places kept for them.

        If faster groups took those, long samples would be thrown away, and never trained on.
        """
        attempts = [self._attempts[index] for index in sorted(self._attempts)]
        oldest = self._num_updates - self._max_staleness
        due = [x for x in attempts if x.started_at <= oldest][:count]
        others = [x for x in attempts if x.started_at > oldest and x.has_outputs]
        return [x for x in due if x.has_outputs] + others[: count - len(due)]

    def _start_up_to(self, limit: int) -> None:
        has_idle = len(self._pending) > len(self._attempts)
        idle = sorted(self._pending.keys() - self._attempts.keys()) if has_idle else []
        for index, row in self._reader.read(max(limit - len(self._pending), 0)):
            self._pending[index] = row
            idle.append(index)
        for index in idle[: max(limit - len(self._attempts), 0)]:
            attempt = Attempt(index, self._pending[index], self._reward, self._num_updates)
            attempt.start(self._loop, self._sampler, partial(self._wakes.put, None))
            self._attempts[index] = attempt

    def _raise_first_error(self) -> None:
        """What ends many groups at once, such as a lost server, is raised once for all of them."""
        failed = [each for each in self._attempts.values() if each.error]
        if failed and (error := failed[0].error):
            self._give_up([each for each in failed if not isinstance(each.error, RequestError)])
            with self._blaming(failed[0]):
                raise error

    @contextmanager
    def _blaming(self, attempt: Attempt) -> Iterator[None]:
        """A row that was refused would be refused again. After any other error, it stays."""
        try:
            yield
        except Exception as problem:
            if is_refused := isinstance(problem, RequestError):
                self._settle(attempt)
            fate = "is skipped" if is_refused else "is tried again by the next call"
            problem.add_note(f"in row {attempt.index} of the sampler, which {fate}")
            raise

    def _count(self, group: Group, name: str, times: int) -> None:
        self._totals[name] += times
        self._totals["reward"] += times * sum(group.rewards)
        self._totals["rewards"] += times * len(group.rewards)

    def _settle(self, attempt: Attempt) -> None:
        del self._attempts[attempt.index], self._pending[attempt.index]

    def _ask_engine(self) -> Mapping[str, Any]:
        """Its state, whose version alone shows an update that was made outside `updating`.

        A busy engine answers after its step. So asking for each group would let one row start in
        each step, and the batch would run dry.
        """
        info = self._engine.get_server_info()
        if info["weight_version"] != self._version:
            self._count_update()
            self._version = info["weight_version"]
        return info["internal_states"][0]

    def _count_update(self) -> None:
        self._num_updates += 1
        oldest = self._num_updates - self._max_staleness
        stale = [each for each in self._attempts.values() if each.started_at < oldest]
        self._totals["restarted_groups"] += len(stale)
        self._give_up(stale)

    def _give_up(self, attempts: list[Attempt]) -> None:
        for each in attempts:
            del self._attempts[each.index]
            each.job.close()

    def _continue(self) -> None:
        if self._has_paused:
            self._engine.continue_generation()
            self._has_paused = False

    def _require_usable(self) -> None:
        if self._is_closed:
            raise EngineStateError("the sampler was closed")
        if self._is_updating:
            raise EngineStateError("the sampler was called within its own handover or update")


def _check_engine(engine: Any) -> None:
    if not isinstance(engine, EngineInterface):
        raise ConfigError(f"engine must be an Engine, a Client or a Router, not {engine!r:.60}")
    if isinstance(getattr(engine._channel, "backend", None), LockstepBackend):
        raise ConfigError(
            "on a process_group all ranks must make the same calls, and a sampler's depend on "
            "timing; give each rank an engine of its own"
        )


def _sizes(count: Any, oversample: Any) -> tuple[int, int]:
    if _integer("count", count, 1) + _integer("oversample", oversample, 0) > MAX_GROUPS:
        raise ConfigError(f"count and oversample may be {MAX_GROUPS} together", "count")
    return count, oversample


def _integer(name: str, value: Any, lowest: int) -> int:
    if not (type(value) is int and value >= lowest):
        raise ConfigError(
            f"{name} must be an integer of at least {lowest}, not {value!r:.40}", name
        )
    return value
