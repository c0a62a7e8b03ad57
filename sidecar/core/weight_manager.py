"""What samples are drawn from, the weights and the adapters, and the rules for changing it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sidecar.core.trainer_adapter import TrainerAdapter
from sidecar.distributed import orders
from sidecar.distributed.group import Ranks
from sidecar.errors import EngineStateError, SidecarError, WeightUpdateError, name_some, suggest
from sidecar.memory.residency import WEIGHTS
from sidecar.runner.executor import Executor
from sidecar.weights.lora.bank import AdapterBank, FusedLora
from sidecar.weights.lora.reader import LoraPair
from sidecar.weights.named_tensors import UNCHANGED
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import Consensus, Hooks, UpdateOptions, WeightWriter

_ONE_WAY = (
    "Either send the model and load no adapter, or load it and send the base weights alone, "
    "within model.disable_adapter()."
)


class WeightManager:
    """A part of the core, and so for one thread at a time."""

    def __init__(
        self,
        executor: Executor,
        ranks: Ranks,
        forget_kv: Callable[[], None],
        end_users_of_lost_adapters: Callable[[], None],
    ) -> None:
        self._executor, self._weights, self._ranks = executor, executor.weights, ranks
        self._forget_kv, self._end_users_of_lost_adapters = forget_kv, end_users_of_lost_adapters
        self.trainer_adapter = TrainerAdapter(executor, ranks)
        self.is_update_open = False

    def resident_weights(self) -> WeightStore:
        self._ranks.require_alive()
        if WEIGHTS in self._executor.memory.released:
            raise EngineStateError(
                'the weights are released; call resume_memory_occupation(["weights"]) first'
            )
        return self._weights

    @contextmanager
    def updating(
        self, terms: UpdateOptions, ballot: Consensus | None = None
    ) -> Iterator[WeightWriter]:
        """A scope for one call's writes, on the calling thread and its stream."""
        weights = self.resident_weights()
        if terms.has_adapter and (loaded := self.loaded_adapters()):
            raise WeightUpdateError(
                f"the model's LoRA adapter would be part of the weights, under the loaded "
                f"{name_some(map(repr, loaded))}. {_ONE_WAY} {UNCHANGED}"
            )
        hooks = _Bookkeeping(weights, self.trainer_adapter, terms, self._forget_kv)
        update = WeightWriter(weights, ballot, terms, hooks)
        try:
            yield update
        finally:
            if update.written or self._executor.is_runner_lost:
                weights.wait_for_writes()
        if terms.is_partial:
            weights.versions.mark_as_partial(update.written)
        if terms.version is not None:
            weights.versions.label(str(terms.version))

    def adapters(self, error: type[SidecarError] = WeightUpdateError) -> AdapterBank:
        if self._executor.adapters is None or not self._executor.resolved.lora:
            raise error("the engine serves no LoRA adapters; start it with enable_lora=True")
        return self._executor.adapters

    def loaded_adapters(self) -> dict[str, str]:
        return self._executor.adapters.sources if self._executor.adapters else {}

    def put_adapter(self, name: str, source: str, fused: FusedLora, version: str | None) -> None:
        """On the calling thread. To replace or to label one, the core must be drained."""
        if self._weights.adapted - self._weights.invalid:
            raise WeightUpdateError(
                f"the weights came with a LoRA adapter of their own, and {name!r} would be applied "
                f"on top of it. {_ONE_WAY.removesuffix('.')}"
            )
        self.trainer_adapter.make_way()
        is_replaced = name in self.loaded_adapters()
        if is_replaced:
            self._forget_kv()
        try:
            self.adapters().put(name, source, fused)
            if self._ranks.size > 1:
                self._ranks.tell(orders.PutAdapter(name, source, self.adapters().pack(fused)))
        finally:
            self._weights.wait_for_writes()
            self._end_users_of_lost_adapters()
        if is_replaced or version is not None:
            self._weights.versions.record_adapter()
        if version is not None:
            self._weights.versions.label(version)

    def drop_adapter(self, name: Any) -> None:
        if not (isinstance(name, str) and name in self.adapters().sources):
            hint = suggest(name, self.loaded_adapters())
            raise WeightUpdateError(f"no LoRA adapter is loaded as {name!r:.80}{hint}")
        self.adapters().drop(name)
        self._ranks.tell(orders.DropAdapter(name))
        self._weights.versions.record_adapter()  # the name may come back as another policy
        self._end_users_of_lost_adapters()
        self._forget_kv()

    def begin_update(self) -> None:
        if self.is_update_open:
            raise EngineStateError("a weight update is open already; call end_weight_update()")
        self.is_update_open = True
        self._weights.versions.begin_anew()

    def end_update(self, is_partial: bool) -> str:
        """Return the version. With a gap the update stays open, and waiting requests stay."""
        if not self.is_update_open:
            raise EngineStateError("no weight update is open; call begin_weight_update() first")
        rounds = self._weights.versions
        missing = rounds.left_out() if rounds.is_open else self._weights.names.parts
        if missing and not is_partial:
            gap = f"the update {rounds.describe(missing)}"
        elif self._weights.invalid:
            gap = self._weights.name_invalid()
        else:
            self.is_update_open = False
            rounds.close()
            return rounds.version
        raise WeightUpdateError(f"{gap}. It stays open: send them, and end it again.")


class _Bookkeeping(Hooks):
    """It runs ahead of each write, so the state is safe wherever an update is cut off."""

    def __init__(
        self,
        weights: WeightStore,
        adapter: TrainerAdapter,
        terms: UpdateOptions,
        forget_kv: Callable[[], None],
    ) -> None:
        self._weights, self._adapter, self._terms = weights, adapter, terms
        self._forget_kv = forget_kv
        self._new_adapter: tuple[dict[str, LoraPair], FusedLora] | None = None

    def check_adapter(self, pairs: dict[str, LoraPair]) -> None:
        self._new_adapter = pairs, self._adapter.prepare(pairs)

    def before_first_write(self) -> None:
        self._forget_kv()
        if self._new_adapter:
            self._adapter.replace(*self._new_adapter)

    def before_write(self, parts: Sequence[str]) -> None:
        self._weights.invalid.update(parts)
        if not self._new_adapter:
            self._adapter.leave(parts)
        if self._terms.has_adapter:
            self._weights.adapted.update(parts)
        else:
            self._weights.adapted.difference_update(parts)
