"""Updates in which each rank cuts its piece from its own tensors, so that none is sent."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import torch

from sidecar.errors import EngineStateError, ErrorInfo, WeightsIncomplete, WeightUpdateError
from sidecar.protocol.call import Call
from sidecar.protocol.weights import (
    CheckModel,
    UpdateWeightsFromModel,
    UpdateWeightsFromTensor,
    VerifyModel,
)
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.tensor_parallel.lockstep.calls import LANE, CollectiveCalls
from sidecar.weights.named_tensors import drain_on_error, pairs_of, unchanged_on_error
from sidecar.weights.sharded_store import ShardedStore
from sidecar.weights.trainer.matching import ModelMatcher, matched_for_update
from sidecar.weights.trainer.module import PASSES_PER_UPDATE, ModuleTensors
from sidecar.weights.transfer.bucket import FLATTENED, unflatten
from sidecar.weights.verify import differing
from sidecar.weights.writer import Consensus, UpdateOptions, WeightWriter


class RankUpdater:
    """Serves the calls for which every rank has the trainer's tensors."""

    def __init__(
        self, calls: CollectiveCalls, store: ShardedStore, resolved: ResolvedConfig
    ) -> None:
        self._calls, self._backend, self._store = calls, calls.backend, store
        self._matcher = ModelMatcher(resolved.spec, resolved.dtype, resolved.trainer_dtype)

    def call(self, call: Call[Any]) -> Any:
        with self._calls.checking():
            match call:
                case UpdateWeightsFromTensor():
                    return self._from_tensors(call)
                case UpdateWeightsFromModel(model, bucket_bytes, version):
                    with matched_for_update(model, bucket_bytes, self._match) as module:
                        write = partial(WeightWriter.apply_whole, read=module.read)
                        return self._apply(write, self._matcher.terms(module, version))
                case VerifyModel(model):
                    return self._differences(model)
                case CheckModel(model):
                    return self._match(ModuleTensors(model))

    def _from_tensors(self, call: UpdateWeightsFromTensor) -> str:
        given, is_bucket = call.named_tensors, call.load_format == FLATTENED
        with unchanged_on_error():
            items = unflatten(given) if is_bucket else pairs_of(given)
        if is_bucket and not items:
            return self._calls.relay(call)
        terms = UpdateOptions(self._matcher.rounding, call.partial, call.weight_version)
        if not isinstance(items, Collection):
            with drain_on_error(stream := map(_gathered, items)):
                write = partial(WeightWriter.apply, named_tensors=stream)
                return self._apply(write, terms, is_stream=True)
        passes = [map(_gathered, items) for _ in range(PASSES_PER_UPDATE)]
        with drain_on_error(chain(*passes)):  # ranks of other engines wait in both passes' gathers
            return self._apply(partial(WeightWriter.apply_whole, read=iter(passes).__next__), terms)

    def _differences(self, model: torch.nn.Module) -> list[str]:
        self._match(module := ModuleTensors(model))
        store, adapter = self._store, None
        with self._calls.rendezvous("verify_weights"), ExitStack() as stack:
            with _Votes(self._calls) as ballot:
                if self._backend:
                    core = stack.enter_context(self._backend.core.borrow(waits_for_requests=False))
                    core.weight_manager.resident_weights()
                    adapter = core.weight_manager.trainer_adapter.pairs
                    store.wait_for_followers()
                ballot.agree()
                with store.alone():
                    own = differing(store, module.read(), self._matcher.for_modules, adapter)
                ballot.agree()
            return [*{name: 0 for each in self._calls.links.exchange(LANE, own) for name in each}]

    def _match(self, module: ModuleTensors) -> None:
        with self._calls.rendezvous("a model's weights"), _Votes(self._calls) as ballot:
            self._matcher.match(module)
            ballot.agree()

    def _apply(
        self, write: Callable[[WeightWriter], None], terms: UpdateOptions, is_stream: bool = False
    ) -> str:
        with self._calls.rendezvous("a weight update"):
            with _Votes(self._calls) as ballot, ExitStack() as stack:
                if self._backend:
                    core = stack.enter_context(self._backend.core.borrow())
                    update = stack.enter_context(core.weight_manager.updating(terms, ballot))
                    self._store.wait_for_followers()
                else:
                    self._store.mark_as_initial()  # rounds are rank 0's to count
                    update = WeightWriter(self._store, ballot, terms)
                ballot.agree(is_due=False)  # rank 0 may wait for requests
                if self._store.names.tied_to:  # each rank compares its shard with an earlier call's
                    versions = self._store.versions
                    own = [*versions.awaited], versions.is_whole
                    awaited, versions.is_whole = self._calls.links.exchange(LANE, own)[0]
                    versions.awaited = {*awaited}
                try:
                    with self._store.alone():
                        write(update)
                    self._store.wait_for_writes()
                    ballot.agree()
                except Exception as problem:
                    if is_stream or not ballot.has_passed_names:
                        raise  # all ranks have stopped at the same tensor
                    raise self._broken_off(problem) from problem
            return self._calls.on_first_rank(update.describe)

    def _broken_off(self, problem: Exception) -> Exception:
        """Each rank wrote at its own pace, so any tensor may be part old and part new."""
        self._calls.links.require_alive()
        self._store.invalidate()
        return WeightsIncomplete(
            f"the update broke off: {ErrorInfo.of(problem).reason}",
            aftermath=f"The engine's weights are incomplete: {self._store.name_invalid()}.",
        )


class _Votes(Consensus):
    """A rank that meets a fault casts it as its next vote, and then all raise."""

    def __init__(self, calls: CollectiveCalls) -> None:
        self._links, self._is_over = calls.links, False
        self.has_passed_names = False  # from then on, any rank may have written

    def agree(self, names: Iterable[str | None] = (), is_due: bool = True) -> None:
        listed = [*names]
        own = hashlib.blake2b(repr(listed).encode(), digest_size=8).hexdigest()
        self._is_over = True
        votes = self._links.exchange(LANE, own, is_due)
        for rank, vote in enumerate(votes):
            if not isinstance(vote, str):
                problem = msgspec.convert(vote, ErrorInfo).error()
                problem.reason = f"on rank {rank}, {problem.reason}"
                raise problem
        if len({*votes}) > 1:
            raise WeightUpdateError("the ranks sent other tensors, or in another order")
        self._is_over = False
        self.has_passed_names |= any(listed)

    def __exit__(self, kind: Any, problem: BaseException | None, traceback: Any) -> None:
        if problem and not self._is_over:
            self._is_over = True
            if not isinstance(problem, Exception):
                return self._links.fail(f"rank {self._links.rank} was interrupted")
            with suppress(EngineStateError):
                self._links.exchange(LANE, ErrorInfo.of(problem), is_due=False)


def _gathered(item: Any) -> Any:
    match item:
        case (name, torch.Tensor() as tensor) if hasattr(tensor, "full_tensor"):
            shard: Any = tensor.detach()
            return name, shard.full_tensor()
    return item
