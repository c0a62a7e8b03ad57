"""A draft head on the device. Its memory is released and resumed with the target's."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from sidecar.distributed.group import Ranks
from sidecar.errors import ConfigError
from sidecar.memory.region import Region
from sidecar.models.decoder import Decoder
from sidecar.models.drafts.initial import initial_weights
from sidecar.models.drafts.model import DraftModel, Target
from sidecar.models.drafts.spec import DRAFT_TO_TARGET, EagleSpec, MtpSpec
from sidecar.models.spec import DecoderShape
from sidecar.runner.draft_training import is_ours
from sidecar.runner.loaded_model import LoadedModel
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.precision import Precision
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.whole_tables import WholeTables
from sidecar.weights.backup import HostBackup
from sidecar.weights.checkpoint.draft_checkpoint import storable
from sidecar.weights.checkpoint.reader import Checkpoint
from sidecar.weights.named_tensors import check_pair, require_data, unchanged_on_error
from sidecar.weights.rounding import Rounding
from sidecar.weights.sharded_store import ShardedStore
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import UpdateOptions, WeightWriter


class DraftHead:
    """Holds the head's weights, which are random without a checkpoint, and its decoder.

    It is never split: with several ranks it lives on rank 0, and takes part in no collective.
    """

    def __init__(
        self, resolved: ResolvedConfig, region: Region, target: Target, targets_store: WeightStore
    ) -> None:
        assert resolved.speculation and resolved.speculation.head
        assert isinstance(resolved.spec, DecoderShape)
        self.spec = spec = resolved.speculation.head
        self.tables = None
        if isinstance(targets_store, ShardedStore):
            assert isinstance(target, Decoder)
            self.tables = WholeTables(target, targets_store, spec.borrowed(target.spec), region)
        else:
            _check_embeddings(target, resolved.spec.hidden_size, region.device)
        self.lender = self.tables.model if self.tables else target  # of embeddings and logits
        self.store = WeightStore(spec.layout, resolved.dtype, region)
        if checkpoint := resolved.speculation.checkpoint:
            self._load(checkpoint)
        elif is_ours(spec):
            for name, values in initial_weights(spec, resolved.device):
                self.store.write(name, values)
        else:
            self.store.fill_randomly()
            if DRAFT_TO_TARGET in self.store.tensors:
                self.store.tensors[DRAFT_TO_TARGET].zero_()
        own = replace(
            resolved, spec=spec, precision=Precision({}, resolved.dtype, None, {}), lora=None,
            records_routes=False, is_deterministic=False, speculation=None,
            sharding=None, ranks=Ranks(),
        )  # fmt: skip
        self._loaded = LoadedModel(own, self.store, target=self.lender)
        assert isinstance(self._loaded.model, DraftModel)
        self.model = self._loaded.model
        self.embed, self.logits = self.model.embed, self.model.logits
        self.backup = HostBackup(self.store.slab, "the draft head's copy during a release")
        self._num_writes_saved: int | None = None

    def attach(self, target: PagedDecoder, num_pages: int, *regions: Region) -> None:
        """Give the head KV in each new pool of the target's."""
        assert target.states
        self.target, self.states, target.draft_model = target, target.states, self.model
        self.decoder = PagedDecoder(self._loaded, num_pages, *regions)

    def update(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
        """All are checked before any is written. Those that are left out stay."""
        with unchanged_on_error():
            count = self.write(named_tensors)
        self.finish_writes()
        return f"updated {count} tensors of the draft head"

    def is_models_own(self, given: str) -> bool:
        """Whether a tensor that came with the model's is of this head, as its MTP layer."""
        is_published = isinstance(self.spec, MtpSpec) and self.spec.stored_as is not None
        return is_published and self.store.names.resolve(given) is not None

    def write(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> int:
        pairs = [storable(*check_pair(each)) for each in named_tensors]
        for name, tensor in pairs:
            if self.store.names.resolve(name) == DRAFT_TO_TARGET:
                _check_vocabulary(tensor, self.spec.vocab_size)
        (writer := WeightWriter(self.store, None, UpdateOptions())).apply(pairs)
        return len(writer.written)

    def finish_writes(self) -> None:
        self.states.forget()  # the head's KV is that of its old weights
        self.store.wait_for_writes()

    def back_up(self) -> None:
        """Bring the copy on the host up to date. During a release it is so already."""
        if self._num_writes_saved != self.store.num_writes:
            self.backup.save()
            self._num_writes_saved = self.store.num_writes

    def _load(self, checkpoint: Checkpoint) -> None:
        spec, store = self.spec, self.store
        if isinstance(spec, EagleSpec):  # some have no bias
            store.write(f"{spec.fusion}.bias", torch.zeros(spec.hidden_size))
        try:
            checkpoint.load_into(Rounding(spec.layout, store.dtype, None), store)
        except ConfigError as problem:
            raise ConfigError(f"the draft model is no {spec.kind} head: {problem}") from None
        if DRAFT_TO_TARGET in store.tensors:
            _check_vocabulary(store.tensors[DRAFT_TO_TARGET], spec.vocab_size)


def _check_embeddings(target: Target, hidden_size: int, device: torch.device) -> None:
    """Only a model on transformers' layers may have others."""
    width = target.token_embeddings(torch.zeros(1, device=device).long()).shape[1]
    if width != hidden_size:
        raise ConfigError(f"a draft head needs embeddings of the hidden size, not of {width}")


def _check_vocabulary(offsets: torch.Tensor, vocab_size: int) -> None:
    """A kernel would write out of bounds."""
    require_data(DRAFT_TO_TARGET, offsets)
    ids = offsets.cpu().flatten() + torch.arange(offsets.numel(), device="cpu")
    if not (ids.min() >= 0 and ids.max() < vocab_size and len(ids.long().unique()) == len(ids)):
        raise ConfigError(
            f"the draft model's {DRAFT_TO_TARGET} must lead to different ids below {vocab_size}"
        )
