"""Data-parallel attention: each group of ranks keeps the KV of its own requests alone.

Each group has a scheduler with its own pages and prefix tree, and their batches are joined into one
step. In that step a page's number also says whose it is.
"""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from sidecar.kv_cache.page_pool import PagePool
from sidecar.protocol.outputs import FinishReason
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request
from sidecar.scheduler.scheduler import OnLeave, Scheduler, SchedulerConfig


class GroupSchedulers:
    """Stands in for a `Scheduler`. A request stays with one group, and all share request slots."""

    def __init__(self, config: SchedulerConfig, count: int, on_leave: OnLeave | None) -> None:
        own = replace(config, chunk_tokens=max(config.chunk_tokens // count, 1))
        free_req_slots, self._on_leave = [*range(config.num_req_slots)][::-1], on_leave
        self.groups = [
            Scheduler(own, on_leave and partial(self._leave, index), free_req_slots)
            for index in range(count)
        ]
        self.running = ChainMap(*(each.running for each in self.groups))
        self._homes: dict[Request, Scheduler] = {}
        self._loads = Counter(dict.fromkeys(self.groups, 0))  # unfinished requests
        self._is_blocked = False

    @property
    def config(self) -> SchedulerConfig:
        return self.groups[0].config

    @property
    def capacity(self) -> int:
        return self.groups[0].capacity

    @property
    def waiting(self) -> bool:
        return any(each.waiting for each in self.groups)

    @property
    def pools(self) -> list[PagePool]:
        return [each.pool for each in self.groups]

    def add(self, requests: Iterable[Request]) -> None:
        """A prompt's samples go where most of it is cached, unless that group is much busier."""
        arrivals: dict[Scheduler, list[Request]] = defaultdict(list)
        loads = self._loads
        for samples in self.groups[0].waiting.group(requests).values():
            least = min(loads.values())
            able = [x for x in self.groups if loads[x] <= least + max(len(samples), least // 2)]
            home = max(able, key=lambda x: (x.num_cached_pages(samples[0]), -loads[x]))
            arrivals[home] += samples
            loads[home] += len(samples)
            self._homes |= dict.fromkeys(samples, home)
        for home, own in arrivals.items():
            home.add(own)

    def schedule(self, *, can_preempt: bool) -> Batch | None:
        """If one group must preempt, all wait until no tokens are in flight."""
        if self._is_blocked and not can_preempt:
            return None
        in_turn = sorted(self.groups, key=lambda each: len(each.running))  # for free request slots
        made = {each: each.schedule(can_preempt=can_preempt) for each in in_turn}
        self._is_blocked = any(each.num_decoding and not batch for each, batch in made.items())
        batches = [made[each] for each in self.groups]
        found = {self._first_page(index): each for index, each in enumerate(batches) if each}
        return _joined(found) if found else None

    def finish(self, request: Request, reason: FinishReason) -> None:
        self._take_home(request).finish(request, reason)

    def abort(self, reasons: Mapping[Request, FinishReason]) -> None:
        by_home: dict[Scheduler, dict[Request, FinishReason]] = defaultdict(dict)
        for request, reason in reasons.items():
            home = self._take_home(request) if request in self._homes else self.groups[0]
            by_home[home][request] = reason
        for home, own in by_home.items():
            home.abort(own)

    def retract(self) -> None:
        for each in self.groups:
            each.retract()

    def resize(self, num_pages: int) -> None:
        for each in self.groups:
            each.resize(num_pages)

    def flush_cache(self) -> None:
        for each in self.groups:
            each.flush_cache()

    def _take_home(self, request: Request) -> Scheduler:
        home = self._homes.pop(request)
        self._loads[home] -= 1
        return home

    def _first_page(self, group: int) -> int:
        return group * (self.config.num_pages + 1)  # each has a scratch page

    def _leave(self, group: int, request: Request, pages: np.ndarray) -> None:
        assert self._on_leave
        self._on_leave(request, pages + self._first_page(group))


def _joined(batches: dict[int, Batch]) -> Batch:
    """By their first pages. The decode rows of all come first."""
    parts, join = batches.values(), np.concatenate
    counts = [each.num_decode_rows for each in parts]
    width = max(each.page_table.shape[1] for each in parts)

    def in_order(lengths: list[int]) -> np.ndarray:
        """For rows or samplers that lie end to end."""
        pairs = zip(lengths, counts, strict=True)
        return join([np.arange(length) >= count for length, count in pairs]).argsort(kind="stable")

    rows = in_order([len(each.kv_lens) for each in parts])
    draws = in_order([len(each.samplers) for each in parts])
    tables = (
        np.pad(each.page_table, ((0, 0), (0, width - each.page_table.shape[1]))) + first
        for first, each in batches.items()
    )
    owners = [request for each in parts for request in each.owners]
    samplers = [request for each in parts for request in each.samplers]
    whole = Batch(
        query_lens=join([each.query_lens for each in parts])[rows],
        kv_lens=join([each.kv_lens for each in parts])[rows],
        page_table=join([*tables])[rows],
        owners=[owners[row] for row in rows],
        samplers=[samplers[draw] for draw in draws],
        req_slots=join([each.req_slots for each in parts])[draws],
        group_sizes=join([each.group_sizes for each in parts]),
        shared_lens=join([each.shared_lens for each in parts]),
        token_ids=join([each.token_ids for each in parts]),
        block_copies=join([x.block_copies.reshape(2, -1) + at for at, x in batches.items()], 1),
    )
    row = token = sum(counts)  # where the next group's prefill starts
    sampler_rows = [np.arange(row)]
    for each, count in zip(parts, counts, strict=True):
        sampler_rows.append(each.sampler_rows[count:] + row - count)
        shift = token - count
        whole.scored_spans += [
            x._replace(first_token=x.first_token + shift) for x in each.scored_spans
        ]
        whole.embedded_spans += [(first + shift, x) for first, x in each.embedded_spans]
        row, token = row + len(each.kv_lens) - count, token + len(each.token_ids)
    whole.sampler_rows = join(sampler_rows)
    return whole
