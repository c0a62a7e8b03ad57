"""A device made of tuples. Each KV slot records the whole prefix that was computed into it.

With windows, its layers share the slots and find them through page maps, as the real ones do. A
recurrent layer's state records the prefix that it has seen, and its ring the last few tokens'.
"""

import zlib
from array import array
from collections import Counter

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.layout import Full
from sidecar.kv_cache.page_pool import SCRATCH_PAGE
from sidecar.kv_cache.sliding_window_pool import SlidingWindowPool
from sidecar.kv_cache.state_pool import SCRATCH_STATE, StatePool
from sidecar.protocol.generate import EngineRequest, LogprobOptions
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.scheduler.request import Request
from sidecar.scheduler.scheduler import Scheduler, SchedulerConfig

STOP = 2


def next_token(prefix, key):
    """Mostly two tokens, so that shared prefixes are common."""
    noise = zlib.crc32(bytes([key, *prefix]))
    return STOP if noise % 67 == 0 else noise >> 8 & 1


class Simulation:
    def __init__(
        self, num_pages=64, num_req_slots=16, chunk_tokens=64, shares_prefixes=True, **limits
    ):
        self.scheduler = Scheduler(
            SchedulerConfig(num_pages, num_req_slots, 160, chunk_tokens, shares_prefixes, **limits)
        )
        self.requests, self.batches = [], []
        self.slots, self.last_tokens = {}, {}
        self.in_flight, self.page_maps = None, {}
        self.layout, self.states, self.rings = limits.get("layout"), {}, {}
        self.recurrent = self.layout and self.layout.recurrent
        self.layout = None if self.recurrent else self.layout
        self.layers = self.layout.layers if self.layout else [Full(1, 1)]

    def request(self, prompt, max_new_tokens=20, key=0, prompt_start=None, stops=()):
        params = SamplingParams(max_new_tokens=max_new_tokens, stop_token_ids=frozenset(stops))
        options = LogprobOptions(prompt_start)
        engine_request = EngineRequest(
            str(len(self.requests)), array("i", prompt), params, key, options
        )
        self.requests.append(Request(engine_request, lambda report: None))
        return self.requests[-1]

    @property
    def unfinished(self):
        return [request for request in self.requests if not request.finish_reason]

    def step(self):
        batch = self.scheduler.schedule(can_preempt=self.in_flight is None)
        assert batch or self.in_flight or not self.unfinished, "the scheduler is stuck"
        launched = self.launch(batch) if batch else None
        self.collect()
        self.in_flight = launched

    def run(self):
        while self.unfinished or self.in_flight:
            assert len(self.batches) < 20_000, "the scheduler spins"
            self.step()
            self.check_pages()

    def collect(self):
        (samples, scores), self.in_flight = self.in_flight or ([], []), None
        for requests, scored in scores:
            for request in requests:
                request.prompt_logprobs += scored
        for request, token in samples:
            if not request.finish_reason and (reason := request.append(token, 0.0, "")):
                self.scheduler.finish(request, reason)

    def launch(self, batch):
        self.batches.append(batch)
        decoding = batch.req_slots[: batch.num_decode_rows]
        tokens = [*(self.last_tokens[each] for each in decoding), *batch.token_ids]
        self.page_maps |= {page: places for page, *places in batch.page_moves.tolist()}
        positions, slots = batch.token_places()
        assert len(set(slots)) == len(slots) and SCRATCH_PAGE not in slots // PAGE_SIZE
        rows = [row for row, count in enumerate(batch.query_lens) for _ in range(count)]
        prefixes = []
        whole = next((i for i, each in enumerate(self.layers) if isinstance(each, Full)), 0)
        for row, token, position in zip(rows, tokens, positions.tolist(), strict=True):
            before = self.read(batch, row, position - 1, whole) if position else ()
            prefixes.append((*before, int(token)))
            for layer in range(len(self.layers)):
                self.slots[self.slot_of(batch, row, position, layer)] = layer, prefixes[-1]
        # Read only now, as attention does, so that a clash between rows shows.
        sequences = []
        for row, end in enumerate(batch.kv_lens.tolist()):
            sequences.append(sequence := self.read(batch, row, end - 1, whole))
            assert len(sequence) == end
            for layer, kind in enumerate(self.layers):
                first = end - batch.query_lens[row] - getattr(kind, "size", end) + 1
                seen = range(max(first, 0), end)
                assert all(self.read(batch, row, i, layer) == sequence[: i + 1] for i in seen)

        scores = []
        if self.recurrent:
            self.recur(batch, sequences)
        if not batch.is_decode_only:
            assert len(tokens) <= self.scheduler.config.chunk_tokens
            size = PAGE_SIZE * (self.layout.block_width if self.layout else 1)
            for source, target in batch.block_copies.T.tolist():
                for offset in range(size):
                    self.slots[target * size + offset] = self.slots.get(source * size + offset)
            for span in batch.scored_spans:
                before = prefixes[span.first_token :]
                scores.append((span.requests, list(zip(before, span.targets, strict=False))))
            sequences = [sequences[row] for row in batch.sampler_rows]
        self.check_groups(batch)
        samples = []
        for request, req_slot, sequence in zip(
            batch.samplers, batch.req_slots, sequences, strict=True
        ):
            self.last_tokens[req_slot] = next_token(sequence, request.noise_key)
            samples.append((request, self.last_tokens[req_slot]))
        return samples, scores

    def recur(self, batch, sequences):
        """Each row must find its own state, and all inputs that it replays or convolves."""
        size, rows = self.recurrent[0].rows, batch.state_rows
        self.copy_states(batch.state_loads)
        assert len({*rows[:, 0]} - {SCRATCH_STATE}) == len(rows)
        for (slot, pages, start, count), sequence in zip(rows.tolist(), sequences, strict=True):
            assert start + count == len(sequence)
            assert not pages or self.states[slot] == sequence[: pages * PAGE_SIZE]
            for position in range(max(pages * PAGE_SIZE + PAGE_SIZE - size, 0), start):
                assert self.rings[slot * size + position % size] == sequence[: position + 1]
            self.states[slot] = sequence[: (len(sequence) - 1) // PAGE_SIZE * PAGE_SIZE]
            for position in range(start, start + count):
                self.rings[slot * size + position % size] = sequence[: position + 1]
        self.copy_states(batch.state_saves)

    def copy_states(self, copies):
        """A copy may run in any number of pieces, so no source may be an earlier one's target."""
        size, written = self.recurrent[0].rows, set()
        for source, target in copies.T.tolist():
            assert not written & {source, target}
            written.add(target)
            self.states[target] = self.states[source]
            for row in range(size):
                self.rings[target * size + row] = self.rings.get(source * size + row)

    def slot_of(self, batch, row, position, layer):
        page = batch.page_table.item(row, position // PAGE_SIZE)
        place = self.page_maps[page][layer] if self.layout else page
        assert place != SCRATCH_PAGE
        return place * PAGE_SIZE + position % PAGE_SIZE

    def read(self, batch, row, position, layer):
        writer, prefix = self.slots[self.slot_of(batch, row, position, layer)]
        assert writer == layer
        return prefix

    def check_groups(self, batch):
        assert batch.group_sizes.sum() == batch.num_decode_rows
        ends = batch.group_sizes.cumsum()
        for end, size, shared in zip(ends, batch.group_sizes, batch.shared_lens, strict=True):
            pages = batch.page_table[end - size : end, : shared // PAGE_SIZE]
            assert (pages == pages[0]).all() and shared < batch.kv_lens[end - size : end].min()

    def check_pages(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        held = Counter(
            page
            for req_slot in scheduler.running
            for page in scheduler._table[req_slot, : scheduler._num_pages[req_slot]].tolist()
        )
        assert held == {page: count for page, count in enumerate(pool.holders) if count}
        cached = [page for page in pool._evictable if page > 0]
        assert sorted([*held, *pool._free_pages, *cached]) == [*range(1, len(pool.holders))]
        if isinstance(pool, SlidingWindowPool):
            self.check_blocks(pool, [*held, *cached])
        if isinstance(pool, StatePool):
            live = pool._slots[[*scheduler.running]].tolist()
            every = sorted([*live, *pool._free_states, *pool._snapshots.values()])
            assert every == [*range(1, scheduler.config.num_states + 1)]
            assert pool._snapshots.keys() <= pool._edges.keys()
        ages = {page: age for age, page in enumerate(pool._evictable)}
        for page, (parent, _) in pool._edges.items():
            assert page in held or page in ages
            if parent > 0 and parent not in held:
                assert page in ages and ages[page] < ages[parent], "a parent would go first"

    def check_blocks(self, pool, pages):
        full = self.layout.full_blocks
        used = [block for block in pool.blocks[pages].ravel().tolist() if block]
        total = self.layout.num_blocks(pool.num_pages)
        assert sorted([*used, *pool._free_blocks]) == [*range(1, total + 1)]
        assert max(used, default=0) <= self.layout.num_blocks(pool.peak), "it has no memory"
        spans = zip(pool._table.tolist(), pool._firsts, pool._ends, strict=True)
        held = Counter(page for row, first, end in spans for page in row[first:end])
        assert held == {page: count for page, count in enumerate(pool._window_holders) if count}
        cached = [-page for page in pool._evictable if page < 0]
        assert sorted([*held, *cached]) == pool.blocks[:, full].nonzero()[0].tolist()
        assert len(cached) == pool._num_evictable_windows

    def check_results(self):
        capacity = min(self.scheduler.config.context_length, self.scheduler.capacity + 1)
        for request in self.requests:
            tokens, start = tuple(request.tokens), request.logprob_options.prompt_start
            for end in range(request.prompt_len, len(tokens)):
                assert tokens[end] == next_token(tokens[:end], request.noise_key)
            assert request.params.stop_token_ids.isdisjoint(tokens[request.prompt_len : -1])
            if request.finish_reason["type"] == "length":
                wanted = request.prompt_len + request.params.max_new_tokens
                assert len(tokens) == min(wanted, capacity)
            if start is not None and request.finish_reason["type"] != "abort":
                ends = range(start + 1, request.prompt_len)
                assert request.prompt_logprobs == [(tokens[:end], tokens[end]) for end in ends]
