"""Drafts with a trained head, whose draws have the noise that the model's own will have.

The model leaves each token's hidden state beside its KV, and the head catches up on them only when
a draft is wanted. So it costs next to nothing while speculation does not pay.

The head's own KV uses the model's pages. Its slot for a token also depends on the next token, so
the last slot of a shared page may be a sibling's. That can only make a draft worse.
"""

from functools import partial

import numpy as np
import torch

from sidecar.kernels.chains import RING, Chains, Spans
from sidecar.kernels.sampling_state import Settings
from sidecar.kv_cache.page_pool import SCRATCH_PAGE
from sidecar.memory.region import Region
from sidecar.models.decoder import Decoder
from sidecar.runner.attention.backend import Plan
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.graphs import DECODE, Graphs, decode_sizes
from sidecar.runner.sampler import Sampler
from sidecar.runner.transfer import Inputs, packed_size, pad, upload
from sidecar.scheduler.batch import Batch
from sidecar.speculative.common_tokens import CommonOutputs, TokenCounts
from sidecar.speculative.draft_rows import describe_spans
from sidecar.speculative.drafter import Drafter

_IS_ADJUSTED = Settings._fields.index("is_adjusted")
_WARM_UP_TOKENS = (16, 32, 64, 128, 1024, 4096)  # a prefill of each has kernels of its own
# On an H100, the small kernels of a pass and of a layer take as long as reading so many weights.
_PASS_WEIGHTS, _LAYER_WEIGHTS = 110e6, 20e6


class HeadDrafter(Drafter):
    """Each pass runs the head over the last tokens of every chain, and guesses one more.

    Those are as many as a step can accept. So the first pass also redoes, from the model's states,
    what the step before computed from the head's guesses, and all passes are one graph.
    """

    def __init__(
        self,
        head: DraftHead,
        chains: Chains,
        sampler: Sampler,
        counts: TokenCounts | None,
        kv_region: Region,
        graph_region: Region,
    ) -> None:
        self._head, self._chains, self._spare = head, chains, sampler.spare_req_slot
        self._resolved = resolved = head.target.resolved
        assert resolved.speculation
        self._window, self._ops = 1 + resolved.speculation.max_size, head.target.model.ops
        # A guess must not be charged to a request's penalties.
        self._settings = sampler.state.settings
        plain = kv_region.empty(*self._settings.shape, dtype=torch.float32)
        self._sampling = sampler.state._replace(settings=plain)
        self._outputs, self._logits = None, head.logits
        if counts:
            assert isinstance(model := head.lender, Decoder)
            self._outputs = CommonOutputs(model, counts, kv_region)
            self._logits = head.model.over(head.store.tensors, {}, self._ops, self._outputs).logits
        self.cost = _cost_of_a_pass(head)
        if most := resolved.max_graph_rows // 2:
            sizes = decode_sizes(most)
            fixed = max(packed_size(self._padding_plan(size).arrays) for size in sizes)
            inputs = fixed + resolved.head_page_table_size
            self.graphs = Graphs({DECODE: sizes}, inputs, graph_region)

    def reset(self) -> None:
        self._head.states.forget()
        self._sampling.settings.zero_()
        if self._outputs:
            self._outputs.reset()

    def warm_up(self, spans: Spans) -> None:
        if not self.graphs:
            return
        for count in _WARM_UP_TOKENS:
            ones = np.ones(min(count, self._resolved.chunk_tokens), np.int64)
            self._prefill(Batch(ones, ones, SCRATCH_PAGE * ones[:, None], token_ids=0 * ones))
        for size in reversed(self.graphs.sizes[DECODE]):
            plan, resolved = self._padding_plan(size), self._resolved
            logits = 4 * size * resolved.spec.vocab_size * resolved.logits_dtype.itemsize
            max_bytes = resolved.activation_bytes(size * self._window) + logits
            self.graphs.capture(DECODE, size, plan.arrays, partial(self._guess, plan), max_bytes)

    def catch_up(self, batch: Batch) -> None:
        self._sampling.settings.copy_(self._settings)[:, _IS_ADJUSTED] = 0
        if self._outputs:
            self._outputs.refresh(has_new_weights=True)
        spans, room = [], self._resolved.chunk_tokens
        for row, end in enumerate((batch.kv_lens - 1).tolist()):
            start = self._head.states.consume(batch.page_table[row], end)
            while start < end:
                spans.append((row, start, stop := min(end, start + room)))
                start, room = stop, room - (stop - start)
                if not room:
                    self._prefill_spans(batch, spans)
                    spans, room = [], self._resolved.chunk_tokens
        if spans:
            self._prefill_spans(batch, spans)

    def draft(self, batch: Batch, sizes: np.ndarray, slack: np.ndarray, spans: Spans) -> None:
        if self._outputs:
            self._outputs.refresh(has_new_weights=False)
        size = self.graphs.size_for(DECODE, len(sizes)) if self.graphs else None
        plan = partial(self._plan, batch, sizes, slack, size)
        passes = max(sizes.max(), 1)  # without any, the head's KV would get a gap
        if self.graphs and size:
            self.graphs.load(plan().arrays)
            for _ in range(passes):
                self.graphs.launch(DECODE, size)
        else:
            inputs = upload(plan().arrays, self._resolved.device)
            for _ in range(passes):
                self._guess(plan(), inputs)  # a backend may keep what it derives from positions

    def _prefill_spans(self, batch: Batch, spans: list[tuple[int, int, int]]) -> None:
        rows, starts, ends = np.array(spans).T
        tokens = np.concatenate([batch.samplers[row].tokens[a + 1 : b + 1] for row, a, b in spans])
        self._prefill(Batch(ends - starts, ends, batch.page_table[rows], token_ids=tokens))

    def _prefill(self, batch: Batch) -> None:
        head, plan = self._head, self._head.decoder.plan(batch)
        inputs = upload(plan.arrays, self._resolved.device)
        states = head.states.table.flatten(0, 1)[inputs["slots"]]
        head.decoder.forward(head.embed(inputs["token_ids"], states), plan, inputs)

    def _plan(self, batch: Batch, sizes: np.ndarray, slack: np.ndarray, size: int | None) -> Plan:
        """For all of a step's passes. A request with a shorter draft repeats its last one."""
        count, window, width = size or len(sizes), self._window, batch.page_table.shape[1]
        roots, last_depths = batch.kv_lens - 1, (sizes - 1).clip(0)
        pages = np.full((count, width), SCRATCH_PAGE, np.int32)
        pages[: len(sizes)] = batch.page_table
        bounds = pad(np.maximum(roots + slack + last_depths, 1), count, 1).repeat(window)
        rows = Batch(np.ones_like(bounds), bounds, pages.repeat(window, 0))
        rows.group_sizes = np.full(count, window)
        rows.shared_lens = pad((roots - window).clip(0), count, 0)
        arrays, attend = self._head.decoder.plan(rows, size and len(bounds))
        own = describe_spans(pad(batch.req_slots, count, self._spare), rows.group_sizes, width)
        own |= {"last_depths": pad(last_depths, count, 0), "spans": np.arange(count)}
        return Plan({**own, "ones": np.ones(count), **arrays}, attend)

    def _padding_plan(self, size: int) -> Plan:
        one, spare = np.ones(1, np.int64), np.array([self._spare])
        batch = Batch(one, one, np.array([[SCRATCH_PAGE]]), req_slots=spare)
        return self._plan(batch, one, 0 * one, size)

    def _guess(self, plan: Plan, inputs: Inputs) -> None:
        """One pass. `inputs` count the passes, so that the next one goes on from here."""
        head, ops, chains, window = self._head, self._ops, self._chains, self._window
        spans = Spans(*(inputs[name] for name in Spans._fields))
        depths, pages, states = spans.offsets, inputs["page_table"], head.states.table.flatten(0, 1)
        tokens, paging = torch.empty_like(inputs["slots"]), (inputs["positions"], inputs["slots"])
        ops.place_rows(chains, spans._replace(offsets=depths - window), tokens, (pages, *paging), 1)
        embedded = head.embed(tokens, states.index_select(0, inputs["slots"]))
        guessed = head.decoder.forward(embedded, plan, inputs)[window - 1 :: window].contiguous()

        # The model's own state replaces the guessed one when it verifies the token.
        positions, slots = torch.empty_like(depths), torch.empty_like(depths)
        tips = spans._replace(firsts=inputs["spans"], counts=inputs["ones"])
        ops.place_rows(chains, tips, tokens, (pages, positions, slots))
        states[slots] = guessed
        samples = guessed.new_empty(len(guessed), 2, dtype=torch.float32)
        ops.sample(self._logits(guessed), spans.req_slots, positions, self._sampling, samples)
        chains.tokens[spans.req_slots, (positions + 1) % RING] = samples[:, 0].int()
        torch.minimum(depths + 1, inputs["last_depths"], out=depths)


def _cost_of_a_pass(head: DraftHead) -> float:
    """What it reads of the head and the output layer, over what a rank's step reads."""
    resolved, layers = head.target.resolved, head.target.model.spec.num_layers
    spec, kept = resolved.spec, resolved.num_common_tokens
    own = head.spec.weights_in_a_step - (kept and (spec.vocab_size - kept) * head.spec.hidden_size)
    whole = spec.layout.numel / resolved.ranks.size
    if resolved.device.type == "cuda":
        return (own + _PASS_WEIGHTS) / (whole + layers * _LAYER_WEIGHTS)
    return own / whole
