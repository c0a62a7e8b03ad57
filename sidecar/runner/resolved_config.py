"""An engine's arguments once resolved, and the memory that they imply."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from sidecar.config import PAGE_SIZE
from sidecar.distributed.group import Ranks
from sidecar.kernels.ops import Ops, torch_ops, triton_ops
from sidecar.kv_cache.budget import Footprint
from sidecar.kv_cache.layout import CacheLayout
from sidecar.kv_cache.page_pool import pages_for
from sidecar.kv_cache.state_storage import state_bytes
from sidecar.kv_cache.storage import page_bytes
from sidecar.models.drafts.spec import DraftSpec, Eagle3Spec
from sidecar.models.encoder import EncoderSpec
from sidecar.models.hf_config import Spec
from sidecar.models.sharding import Sharding
from sidecar.models.spec import ModelSpec
from sidecar.models.task import LAST_TOKEN
from sidecar.models.unpaged import UnpagedSpec
from sidecar.runner.draft_config import DraftConfig
from sidecar.runner.draft_training import training_bytes
from sidecar.runner.logprobs import BLOCK_ROWS
from sidecar.runner.precision import Precision
from sidecar.runner.sampler import state_bytes_per_req_slot
from sidecar.weights.lora.bank import LoraLimits
from sidecar.weights.rounding import Rounding

SLOTS_FOR_EACH_SNAPSHOT = 4
_LARGE_VOCAB = 100_000  # in a smaller one, rare tokens are too few to save much
_WORKSPACE_BYTES = 512 * 2**20  # attention's partial results, cuBLAS, and loaded kernels


@dataclass(frozen=True)
class ResolvedConfig:
    """What `resolve` decided for one rank: its model, device, dtypes, backend and limits."""

    spec: Spec
    device: torch.device
    dtype: torch.dtype
    trainer_dtype: str | None
    backend: str
    context_length: int
    num_req_slots: int
    max_rows: int  # of a decode step, drafts included
    chunk_tokens: int
    max_graph_rows: int  # 0 without graphs
    has_prefill_graphs: bool  # if there are graphs at all
    max_mixed_rows: int  # that decode within the graph of a prefill
    precision: Precision
    lora: LoraLimits | None
    records_routes: bool
    keeps_hidden_states: bool
    is_deterministic: bool
    speculation: DraftConfig | None
    sharding: Sharding | None
    ranks: Ranks = field(default_factory=Ranks)

    @cached_property
    def own_spec(self) -> Spec:
        """The model's spec, with head counts divided over the tensor-parallel ranks."""
        if self.sharding and isinstance(self.spec, ModelSpec):
            return self.spec.split(self.sharding.size, self.attention_groups)
        return self.spec

    @property
    def attention_groups(self) -> int:
        return self.sharding.attention_groups if self.sharding else 1

    @property
    def num_states(self) -> int:
        """If layers are recurrent: one for each request slot, and some more for snapshots."""
        return self.num_req_slots + self.num_req_slots // SLOTS_FOR_EACH_SNAPSHOT + 2

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self.spec.layout, self.dtype, self.trainer_dtype)

    @cached_property
    def cache_layout(self) -> CacheLayout | None:
        """None for an encoder, which caches nothing."""
        if isinstance(spec := self.own_spec, EncoderSpec):
            return None
        # FlashInfer takes no page map, and experts and hidden states are kept by whole pages.
        drafts = self.speculation
        has_head = isinstance(spec, DraftSpec) or (
            drafts and (drafts.head or drafts.has_head_elsewhere)
        )
        keeps_pages = self.backend == "flashinfer" or self.records_routes or has_head
        is_plain = not spec.recurrent_specs and self.attention_groups == 1
        frees_windows = self.generates and is_plain and not keeps_pages
        return CacheLayout(spec.cache_specs, self.context_length if frees_windows else 0)

    @property
    def lets_pool_grow(self) -> bool:
        """Ranks would have to agree on each growth, and torch's indexing may copy a whole pool."""
        return self.ranks.size == 1 and self.backend != "torch_native"

    def ops(self) -> Ops:
        runs_reference_ops = self.device.type == "cpu" and self.backend != "triton"
        return (torch_ops if runs_reference_ops else triton_ops)(self.is_deterministic)

    @property
    def generates(self) -> bool:
        return self.spec.task.kind == "generate"

    @property
    def needs_whole_prompts(self) -> bool:
        """No chunks and no shared prefixes: pages hold nothing, or pooling reads every position."""
        is_unpaged = isinstance(self.spec, EncoderSpec | UnpagedSpec)
        return is_unpaged or self.spec.task.pooling != LAST_TOKEN

    @property
    def longest_span(self) -> int:
        """The most tokens of an image that must be computed in one step, or 0."""
        vision = self.spec.vision if isinstance(self.spec, ModelSpec) else None
        return min(vision.longest_span, self.context_length) if vision else 0

    @property
    def logits_dtype(self) -> torch.dtype:
        is_wide = isinstance(self.spec, ModelSpec) and self.spec.has_fp32_head
        return torch.float32 if is_wide else self.dtype

    @property
    def ngram_cells(self) -> int:
        """Of the table that n-gram drafts come from. A token takes up to three."""
        return 2**23 if self.device.type == "cuda" else 2**20

    @property
    def num_common_tokens(self) -> int:
        """Those that a draft head guesses among, or 0 if it reads a whole output layer."""
        head, size = self.speculation and self.speculation.head, self.spec.vocab_size
        has_own = isinstance(head, Eagle3Spec) and head.num_outputs
        is_worth_it = (
            head and not has_own and isinstance(self.spec, ModelSpec) and size >= _LARGE_VOCAB
        )
        return min(size // 3, 2**15) if is_worth_it else 0

    @property
    def head_page_table_size(self) -> int:
        """In a graph of a draft head, which has a row for each token that a step may accept."""
        assert self.speculation
        rows = self.max_graph_rows // 2 * (1 + self.speculation.max_size)
        return rows * pages_for(self.context_length)

    @property
    def useful_pages(self) -> int:
        """The most pages that could be in use at once. Scoring holds two steps' worth."""
        context_pages = pages_for(self.context_length)
        if self.generates:
            return self.num_req_slots * context_pages
        return context_pages + 2 * (pages_for(self.chunk_tokens) + self.num_req_slots)

    def activation_bytes(self, num_tokens: int) -> int:
        """An upper bound for one forward pass. Doubled, as the allocator fragments."""
        workspace = _WORKSPACE_BYTES if self.device.type == "cuda" else 0
        if self.sharding and self.generates:  # a rank's own logits, and those of all
            rows = min(num_tokens, self.max_rows)
            workspace += 2 * rows * self.spec.vocab_size * self.logits_dtype.itemsize
        return 2 * num_tokens * self.spec.activation_width * self.dtype.itemsize + workspace

    def footprint(self) -> Footprint:
        spec, size = self.own_spec, self.dtype.itemsize
        num_tokens = self.chunk_tokens + self.needs_whole_prompts * self.context_length
        num_tokens += self.longest_span
        activations = self.activation_bytes(max(num_tokens, self.max_rows))
        if not self.cache_layout:
            return Footprint(page=1, slots=0, activations=activations)
        num_logits = spec.vocab_size if self.generates else 0
        logit_size = self.logits_dtype.itemsize
        page = page_bytes(self.cache_layout, self.precision.kv_dtype) or 1  # without attention
        if isinstance(spec, ModelSpec) and spec.experts and self.records_routes:
            page += PAGE_SIZE * spec.num_layers * 2 * spec.experts.choices * self.attention_groups
        if isinstance(spec, ModelSpec | UnpagedSpec) and spec.vision:
            activations += spec.vision.activation_bytes(min(self.context_length, 4096), size)
        if drafts := self.speculation:  # the logits of each depth, and a head's in fp32
            activations += self.max_rows * num_logits * (logit_size + 12 * bool(drafts.head))
            if head := drafts.head:
                page += page_bytes(CacheLayout(head.cache_specs, 0), self.dtype)
                page += PAGE_SIZE * head.hidden_size * size
                activations += self.num_common_tokens * head.hidden_size * logit_size
                if drafts.training_share:  # between two steps
                    activations = max(activations, training_bytes(head, self.device.type, size))
                activations += 4 * self.head_page_table_size
            else:
                activations += 4 * self.ngram_cells
        return Footprint(
            page=page,
            slots=(self.num_req_slots + 1) * state_bytes_per_req_slot(num_logits)
            + (self.num_states + 1) * state_bytes(self.cache_layout.recurrent, self.dtype)
            + (self.max_rows + 1) * num_logits * logit_size,
            activations=activations + BLOCK_ROWS * num_logits * (8 + size),
        )
