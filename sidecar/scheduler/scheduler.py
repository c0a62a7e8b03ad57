"""Continuous batching: admission, chunked prefill, decode and preemption.

Counters advance when a step is scheduled, not when it ends. Steps run in order, so a later step may
rely on what an earlier one will have written, and the host can stay a step ahead of the device.
Only drafts count later, once they are known to be right; until then they just have their slots.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.layout import CacheLayout
from sidecar.kv_cache.page_pool import PagePool, pages_for
from sidecar.kv_cache.sliding_window_pool import SlidingWindowPool
from sidecar.kv_cache.state_pool import StatePool
from sidecar.protocol.outputs import FinishReason
from sidecar.scheduler.batch import Batch, PromptSpan
from sidecar.scheduler.groups import find_groups
from sidecar.scheduler.request import NO_REQ_SLOT, Request
from sidecar.scheduler.waiting import WaitingQueue

_LOOKAHEAD_PAGES = 2  # admission leaves each request this much room to grow, so it doesn't thrash

OnLeave = Callable[[Request, np.ndarray], None]  # a request is about to give up these pages


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits and policies that a scheduler works under."""

    num_pages: int
    num_req_slots: int
    context_length: int
    chunk_tokens: int
    shares_prefixes: bool
    splits_prompts: bool = True  # if not, a step may exceed `chunk_tokens` by one prompt
    mixes_chunks: bool = False  # whether decode rows join the steps that prefill
    layout: CacheLayout | None = None  # None if nothing is cached, and pages only count tokens
    num_states: int = 0  # if layers are recurrent, more than `num_req_slots`
    longest_span: int = 0  # if images see ahead, no chunk ends in one, and may grow by so much


@dataclass
class _Chunk:
    """The part of a group's prompt that one step computes."""

    group: list[Request]  # the first member computes for all
    start: int
    end: int


class Scheduler:
    """Chooses the requests of each step, and gives them request slots and pages of KV."""

    def __init__(
        self,
        config: SchedulerConfig,
        on_leave: OnLeave | None = None,
        free_req_slots: list[int] | None = None,
    ) -> None:
        self.config, self._on_leave = config, on_leave
        self.waiting = WaitingQueue(forms_groups=config.shares_prefixes)
        self.running: dict[int, Request] = {}  # by request slot, oldest first
        self._prefilling: list[Request] = []  # the group whose prompt is partly computed

        self._free_req_slots = free_req_slots or [*range(config.num_req_slots)][::-1]
        self._table = np.zeros((config.num_req_slots, pages_for(config.context_length)), np.int32)
        self._num_pages = np.zeros(config.num_req_slots, np.int64)
        self._num_computed = np.zeros(config.num_req_slots, np.int64)
        self._max_computed = np.zeros(config.num_req_slots, np.int64)  # the last token needs no KV
        self._num_drafted = np.zeros(config.num_req_slots, np.int64)  # in steps in flight

        self._decoding = np.zeros(0, np.int64)  # request slots, in the order of the radix tree
        self._decode_groups: tuple[np.ndarray, np.ndarray] | None = None
        self.resize(config.num_pages)

    @property
    def capacity(self) -> int:
        """The most tokens of KV that one request can have."""
        return self.pool.longest_sequence * PAGE_SIZE

    @property
    def num_decoding(self) -> int:
        return len(self._decoding)

    @property
    def has_drafts_in_flight(self) -> bool:
        return bool(self._num_drafted.any())

    @property
    def pools(self) -> list[PagePool]:
        return [self.pool]

    def num_cached_pages(self, request: Request) -> int:
        return self._match(request)[1]

    def add(self, requests: Iterable[Request]) -> None:
        """Queue arrivals: the best cached first, then by their tokens, so prefixes stay warm."""
        groups = list(self.waiting.group(requests).items())
        if self.config.shares_prefixes and len(groups) > 1:
            groups.sort(key=lambda item: (-self.num_cached_pages(item[1][0]), item[1][0].tokens))
        elif not self.config.splits_prompts:  # an encoder pads to the longest
            groups.sort(key=lambda item: len(item[1][0].tokens))
        for key, group in groups:
            self.waiting.push_back(key, group)

    def schedule(self, *, can_preempt: bool) -> Batch | None:
        """The next step, or None if there is none until the tokens in flight have come back.

        A request can be preempted only while none are in flight.
        """
        if self._windows:
            self._windows.slide(self._num_computed)
        # More decode rows would leave prompts too little of the chunk to be admitted.
        mixes = self.config.mixes_chunks and 2 * len(self._decoding) <= self.config.chunk_tokens
        mixes = mixes and not self.has_drafts_in_flight  # a prefill needs true lengths
        decoding = self._schedule_decode(can_preempt) if mixes else self._decoding[:0]
        if chunks := self._schedule_prefill(self.config.chunk_tokens - len(decoding)):
            batch = self._batch_with_prefill(decoding, chunks)
        elif len(decoding := decoding if mixes else self._schedule_decode(can_preempt)):
            batch = self._decode_batch(decoding)
        else:
            return None
        if self._windows:
            batch.page_moves = self._windows.take_moves()
        if self._states:
            req_slots, counts = np.array([each.req_slot for each in batch.owners]), batch.query_lens
            batch.state_rows = self._states.rows(req_slots, batch.kv_lens - counts, counts)
            batch.state_loads, batch.state_saves = self._states.take_copies()
        return batch

    def slack(self, batch: Batch) -> np.ndarray:
        """By how many tokens the drafts in flight may yet lengthen each row."""
        return self._num_drafted[batch.req_slots]

    def reserve_drafts(self, batch: Batch, wanted: np.ndarray) -> np.ndarray:
        """Give decode rows slots for drafts, and return for how many tokens. It preempts nobody.

        A draft also takes the slot after it, so that the next step can run however it fares.
        """
        req_slots, slack = batch.req_slots, self.slack(batch)
        taken = self._num_computed[req_slots] + slack + 1
        sizes = np.minimum(wanted, self._max_computed[req_slots] - taken).clip(0)
        if self._states:  # a draft ends within its root's page, where that is known
            sizes = np.minimum(sizes, np.where(slack, PAGE_SIZE - 1, (1 - taken) % PAGE_SIZE))
        had = self._num_pages[req_slots]
        lacking = (sizes > 0) * (pages_for(taken + sizes) - had).clip(0)
        if lacking.sum() > self.pool.num_available:
            sizes, lacking = np.minimum(sizes, had * PAGE_SIZE - taken).clip(0), 0 * lacking
        for count in range(lacking.max()):
            self._add_a_page(req_slots[lacking > count])
        self._num_drafted[req_slots] += sizes
        batch.page_table = self._table[req_slots, : self._num_pages[req_slots].max()]
        if self._windows:
            batch.page_moves = np.concatenate([batch.page_moves, self._windows.take_moves()])
        return sizes

    def accept_drafts(self, req_slots: np.ndarray, sizes: np.ndarray, accepted: np.ndarray) -> None:
        """Only the tokens that were right count as computed, so no other is ever cached."""
        self._num_drafted[req_slots] -= sizes
        self._num_computed[req_slots] += accepted

    def finish(self, request: Request, reason: FinishReason) -> None:
        """End a running request, and cache what it computed."""
        request.finish_reason = reason
        self._free_req_slot(request)

    def abort(self, reasons: Mapping[Request, FinishReason]) -> None:
        """End requests wherever they are. No step may be in flight."""
        if any(request in reasons for request in self._prefilling):
            self._requeue_partial_prefill()
        for request, reason in reasons.items():
            request.finish_reason = reason
            self.waiting.discard(request)
            if request.req_slot != NO_REQ_SLOT:
                self._free_req_slot(request)

    def retract(self) -> None:
        """Send every running request back to wait, in order. No step may be in flight."""
        self._requeue_partial_prefill()
        while self.running:
            self._preempt_youngest()

    def resize(self, num_pages: int) -> None:
        """Go on with an empty pool of another size. No request may be running."""
        self.config = replace(self.config, num_pages=num_pages)
        self._table.fill(0)  # entries past a row's end may be read, and must have memory
        layout, self._windows, self._states = self.config.layout, None, None
        if layout and layout.recurrent:
            self._states = StatePool(num_pages, self.config.num_states, self.config.num_req_slots)
        elif layout and layout.window:
            self._windows = SlidingWindowPool(
                num_pages, layout, self._table, self.config.longest_span
            )
        self.pool: PagePool = self._states or self._windows or PagePool(num_pages)

    def flush_cache(self) -> None:
        """Forget all cached KV. Running requests keep theirs, but it is never cached."""
        self._requeue_partial_prefill()
        self.pool.forget()
        for request in self.running.values():
            request.is_cacheable = False

    def _schedule_prefill(self, budget: int) -> list[_Chunk]:
        chunks: list[_Chunk] = []
        while budget > 0 and (group := self._prefilling or self._admit()):
            leader = group[0]
            start = int(self._num_computed[leader.req_slot])
            end = len(leader.tokens)
            end = min(end, start + budget) if self.config.splits_prompts else end
            if self.config.longest_span:
                end = leader.image_around(end)[1]
            if self._windows and (end := self._hold_windows(self._windows, group, end)) <= start:
                self._prefilling = group
                break
            if self._states:
                end = self._states.reach(leader.req_slot, start, end)
            budget -= end - start
            chunks.append(_Chunk(group, start, end))
            self._num_computed[leader.req_slot] = end
            if leader.is_cacheable:
                full_pages = self._table[leader.req_slot, : end // PAGE_SIZE].tolist()
                published = self.pool.publish(leader.page_key, full_pages, leader.num_published)
                for member in group:
                    member.num_published = published
            self._prefilling = group if end < len(leader.tokens) else []
            if self._prefilling and self._states:  # its next chunk starts from this one's state
                break
        return chunks

    def _hold_windows(self, windows: SlidingWindowPool, group: list[Request], end: int) -> int:
        """Give a chunk window blocks up to `end`, or as far as they last. Return its end."""
        leader, *siblings = [request.req_slot for request in group]
        num_tokens = len(group[0].tokens)
        own_last_pages = len(siblings) if num_tokens % PAGE_SIZE else 0
        end = min(end, (windows.reach(leader) - own_last_pages) * PAGE_SIZE)
        if self.config.longest_span:
            end = group[0].image_around(end)[0]
        if end > self._num_computed[leader]:
            windows.extend(np.array([leader]), pages_for(end))
        if siblings and end == num_tokens:
            windows.start(siblings, end)
        return end

    def _admit(self) -> list[Request]:
        """Admit the first waiting group, or as much of it as will ever fit, and give it pages."""
        if not self.waiting or not self._free_req_slots:
            return []
        least_req_slots = self.config.num_req_slots // 8
        candidates = self.waiting.head(max(len(self._free_req_slots), least_req_slots))
        leader = candidates[0]
        if len(self._free_req_slots) < min(len(candidates), least_req_slots):
            return []  # request slots free up soon, and a whole group costs one prefill

        num_tokens = len(leader.tokens)
        num_full, has_tail = num_tokens // PAGE_SIZE, int(num_tokens % PAGE_SIZE > 0)
        cached, num_hits = self._match(leader)
        num_matched, cached = len(cached), cached[:num_hits] if self._states else cached
        room = self.pool.room_after(cached, num_full) - self._pages_to_grow()
        count = 0
        for request in candidates[: len(self._free_req_slots)]:
            request.max_len = self._max_len(request)
            growth = max(pages_for(request.max_len - 1) - num_full - has_tail, 0)
            room -= has_tail + min(growth, _LOOKAHEAD_PAGES)
            if room < 0 and (count or self.running):
                break
            count += 1
        if not count:
            return []

        self.pool.hold(cached)
        if self._windows:  # before an allocation evicts them
            self._table[self._free_req_slots[-1], : len(cached)] = cached
            self._windows.start(self._free_req_slots[-1:], num_hits * PAGE_SIZE)
        shared = cached + self.pool.allocate(num_full - len(cached))
        group = self.waiting.pop(count)
        for request in group:
            if request is not leader:
                self.pool.hold(shared)
            self._assign_req_slot(request, shared + self.pool.allocate(has_tail), num_hits)
            if not request.has_started:
                request.has_started = True
                request.cached_tokens = num_hits * PAGE_SIZE if request is leader else num_tokens
        if self._states:
            self._states.start([request.req_slot for request in group], cached, num_matched)
        return group

    def _match(self, request: Request) -> tuple[list[int], int]:
        """Cached pages, short of the positions whose logits are needed, and how many are hits."""
        if request.embeds is not None:
            return [], 0
        unscored = request.first_unscored
        limit = len(request.tokens) - 1 if unscored is None else unscored
        cached = self.pool.match(request.page_key, limit)
        return cached, self.pool.num_hits(cached)

    def _max_len(self, request: Request) -> int:
        wanted = request.params.max_new_tokens
        room = min(self.config.context_length, self.capacity + 1)
        return room if wanted is None else min(room, request.prompt_len + wanted)

    def _pages_to_grow(self) -> int:
        """What admission leaves for the running requests. A free request slot counts 0."""
        remaining = -(-self._max_computed // PAGE_SIZE) - self._num_pages
        return int(remaining.clip(0, _LOOKAHEAD_PAGES).sum())

    def _assign_req_slot(self, request: Request, pages: list[int], num_cached_pages: int) -> None:
        request.req_slot = req_slot = self._free_req_slots.pop()
        request.num_published = num_cached_pages
        request.is_cacheable = self.config.shares_prefixes and request.embeds is None
        self.running[req_slot] = request
        self._table[req_slot, : len(pages)] = pages
        self._num_pages[req_slot] = len(pages)
        self._num_computed[req_slot] = num_cached_pages * PAGE_SIZE
        self._max_computed[req_slot] = request.max_len - 1

    def _free_req_slot(self, request: Request) -> None:
        req_slot, request.req_slot = request.req_slot, NO_REQ_SLOT
        pages = self._table[req_slot, : self._num_pages[req_slot]]
        if self._on_leave:
            self._on_leave(request, pages)
        if self._windows:
            self._windows.stop(req_slot, self._num_computed[req_slot])
        cached, computed = [], int(self._num_computed[req_slot])
        if request.is_cacheable:
            full = min(computed, len(request.tokens)) // PAGE_SIZE
            cached = self.pool.retire(request.page_key, pages.tolist(), request.num_published, full)
        else:
            self.pool.free(pages)
        if self._states:
            self._states.stop(req_slot, cached, computed)
        del self.running[req_slot]
        self._free_req_slots.append(req_slot)
        self._num_pages[req_slot] = self._max_computed[req_slot] = self._num_drafted[req_slot] = 0
        self._keep_decoding(self._decoding != req_slot)

    def _preempt_youngest(self) -> None:
        group = self._prefilling or [next(reversed(self.running.values()))]
        for request in group:
            request.num_retractions += 1
        self._requeue(group)

    def _requeue_partial_prefill(self) -> None:
        if self._prefilling:
            self._requeue(self._prefilling)

    def _requeue(self, group: list[Request]) -> None:
        for request in group:
            self._free_req_slot(request)
        self.waiting.push_front(group)
        self._prefilling = []

    def _batch_with_prefill(self, decoding: np.ndarray, chunks: list[_Chunk]) -> Batch:
        samplers = [self.running[req_slot] for req_slot in decoding.tolist()]
        owners = samplers + [chunk.group[0] for chunk in chunks]
        token_ids, page_copies, spans, embedded = [], [], [], []
        num_tokens, sampler_rows = len(decoding), [*range(len(decoding))]
        for row, chunk in enumerate(chunks, len(decoding)):
            leader, members = chunk.group[0], [each.req_slot for each in chunk.group]
            token_ids.append(np.frombuffer(leader.tokens[chunk.start : chunk.end], np.int32))
            if (unscored := leader.first_unscored) is not None:
                first = max(unscored, chunk.start)
                if targets := leader.tokens[first + 1 : chunk.end + 1].tolist():
                    spans.append(PromptSpan(chunk.group, num_tokens + first - chunk.start, targets))
            if leader.embeds is not None and chunk.start < leader.prompt_len:
                embedded.append((num_tokens, leader.embeds[chunk.start : chunk.end]))
            num_tokens += chunk.end - chunk.start
            if self._states:
                key_of = leader.page_key if leader.is_cacheable else None
                self._states.after_chunk(members, key_of, chunk.end, len(leader.tokens))
            if chunk.end == len(leader.tokens):
                samplers += chunk.group
                sampler_rows += [row] * len(chunk.group)
                self._num_computed[members] = chunk.end
                if chunk.end % PAGE_SIZE:
                    source, *targets = self._table[members, chunk.end // PAGE_SIZE].tolist()
                    page_copies += [(source, target) for target in targets]

        req_slots = np.array([request.req_slot for request in samplers], np.int64)
        group_sizes, shared_lens = self._groups() if len(decoding) else (decoding, decoding)
        self._start_decoding(req_slots[len(decoding) :])
        row_req_slots = [owner.req_slot for owner in owners]
        kv_lens = self._num_computed[row_req_slots]
        copies = np.array(page_copies, np.int64).reshape(-1, 2).T
        if self._windows:
            copies = self._windows.blocks[copies].reshape(2, -1).astype(np.int64)
        return Batch(
            query_lens=np.array([1] * len(decoding) + [each.end - each.start for each in chunks]),
            kv_lens=kv_lens,
            page_table=self._table[row_req_slots, : pages_for(kv_lens.max())],
            owners=owners,
            samplers=samplers,
            req_slots=req_slots,
            token_ids=np.concatenate(token_ids),
            sampler_rows=np.array(sampler_rows, np.int64),
            block_copies=copies,
            scored_spans=spans,
            embedded_spans=embedded,
            group_sizes=group_sizes,
            shared_lens=shared_lens,
        )

    def _start_decoding(self, req_slots: np.ndarray) -> None:
        """Sorting by pages is a walk of the radix tree, which puts relatives side by side."""
        order = sorted(
            [*self._decoding.tolist(), *req_slots.tolist()],
            key=lambda req_slot: self._table[req_slot, : self._num_pages[req_slot]].tobytes(),
        )
        self._decoding, self._decode_groups = np.array(order, np.int64), None

    def _keep_decoding(self, is_kept: np.ndarray) -> None:
        if not is_kept.all():
            self._decoding, self._decode_groups = self._decoding[is_kept], None

    def _schedule_decode(self, can_preempt: bool) -> np.ndarray:
        """Make room for one more token of each decoding request. Return their request slots."""
        self._keep_decoding((self._num_computed < self._max_computed)[self._decoding])
        while True:
            req_slots = self._decoding
            is_full = self._num_computed[req_slots] == self._num_pages[req_slots] * PAGE_SIZE
            growing = req_slots[is_full]
            if len(growing) <= self.pool.num_available:
                break
            if not can_preempt:
                return req_slots[:0]
            self._preempt_youngest()
        if len(growing):
            self._add_a_page(growing)
        self._num_computed[req_slots] += 1
        return req_slots

    def _add_a_page(self, req_slots: np.ndarray) -> None:
        self._table[req_slots, self._num_pages[req_slots]] = self.pool.allocate(len(req_slots))
        self._num_pages[req_slots] += 1
        if self._windows:
            self._windows.extend(req_slots, self._num_pages[req_slots])

    def _decode_batch(self, req_slots: np.ndarray) -> Batch:
        kv_lens = self._num_computed[req_slots]
        page_table = self._table[req_slots, : pages_for(kv_lens.max())]
        samplers = [self.running[req_slot] for req_slot in req_slots.tolist()]
        rows = np.ones_like(req_slots), kv_lens, page_table, samplers, samplers, req_slots
        return Batch(*rows, *self._groups())

    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the decoding requests: the size of each run of relatives, and its shared tokens."""
        if self._decode_groups is None:
            kv_lens = self._num_computed[self._decoding]
            page_table = self._table[self._decoding, : pages_for(kv_lens.max())]
            self._decode_groups = find_groups(page_table, kv_lens)
        return self._decode_groups
