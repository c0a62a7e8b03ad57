"""The rules for changing what samples are drawn from: the weights and the LoRA adapters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sidecar.core.trainer_adapter import TrainerAdapter
from sidecar.distributed import orders
from sidecar.distributed.group import Ranks
from sidecar.errors import EngineStateError, SidecarError, WeightUpdateError, name_some, suggest
from sidecar.memory.residency import WEIGHTS
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.executor import Executor
from sidecar.weights.lora.bank import AdapterBank, FusedLora
from sidecar.weights.lora.unmerged import paired
from sidecar.weights.named_tensors import UNCHANGED
from sidecar.weights.store import WeightStore
from sidecar.weights.writer import Consensus, UpdateOptions, WeightWriter

_ONE_WAY = (
    "Either send the model and load no adapter, or load it and send the base weights alone, "
    "within model.disable_adapter()."
)


class WeightManager:
    """Keeps KV, adapters and versions in step with the weights. Only the core's owner calls it."""

    def __init__(
        self,
        executor: Executor,
        ranks: Ranks,
        forget_kv: Callable[[], None],
        end_users_of_lost_adapters: Callable[[], None],
    ) -> None:
        self._executor, self._weights, self._ranks = executor, executor.weights, ranks
        self.forget_kv, self._end_users_of_lost_adapters = forget_kv, end_users_of_lost_adapters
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
        self, options: UpdateOptions, consensus: Consensus | None = None
    ) -> Iterator[WeightWriter]:
        """Give the writer for one call, which writes on the calling thread and stream."""
        writer = _ServingWriter(self, consensus, options, self._executor.draft_head)
        if options.has_adapter and (loaded := self.loaded_adapters()):
            raise WeightUpdateError(
                f"the model's LoRA adapter would be part of the weights, under the loaded "
                f"{name_some(map(repr, loaded))}. {_ONE_WAY} {UNCHANGED}"
            )
        try:
            yield writer
        finally:
            if writer.written or self._executor.is_runner_lost:
                self._weights.wait_for_writes()
            if writer.written_head:
                writer.written_head.finish_writes()
        if options.version is not None:
            self._weights.versions.label(str(options.version))

    def adapters(self, error: type[SidecarError] = WeightUpdateError) -> AdapterBank:
        if self._executor.adapters is None or not self._executor.resolved.lora:
            raise error(
                "the engine serves no LoRA adapters; start it with enable_lora=True", "lora_path"
            )
        return self._executor.adapters

    def loaded_adapters(self) -> dict[str, str]:
        return self._executor.adapters.sources if self._executor.adapters else {}

    def put_adapter(self, name: str, source: str, fused: FusedLora, version: str | None) -> None:
        """Load an adapter. To replace or to label one, the core must be drained first."""
        if self._weights.adapted - self._weights.invalid:
            raise WeightUpdateError(
                f"the weights came with a LoRA adapter of their own, and {name!r} would be applied "
                f"on top of it. {_ONE_WAY.removesuffix('.')}"
            )
        self.trainer_adapter.make_way()
        is_replaced = name in self.loaded_adapters()
        if is_replaced:
            self.forget_kv()
        try:
            self.adapters().put(name, source, fused)
            if self._ranks.size > 1:
                self._ranks.tell(orders.PutAdapter(name, source, self.adapters().pack(fused)))
        finally:
            self._weights.wait_for_writes()
            self._end_users_of_lost_adapters()
        if is_replaced or version is not None:
            self._weights.versions.open()
        if version is not None:
            self._weights.versions.label(version)

    def drop_adapter(self, name: Any, version: str | None) -> None:
        if not (isinstance(name, str) and name in self.adapters().sources):
            hint = suggest(name, self.loaded_adapters())
            raise WeightUpdateError(f"no LoRA adapter is loaded as {name!r:.80}{hint}")
        self.adapters().drop(name)
        self._ranks.tell(orders.DropAdapter(name))
        self._weights.versions.open()  # the name may come back as another policy
        self._end_users_of_lost_adapters()
        self.forget_kv()
        if version is not None:
            self._weights.versions.label(version)

    def begin_update(self) -> None:
        if self.is_update_open:
            raise EngineStateError("a weight update is open already; call end_weight_update()")
        self.is_update_open = True
        self._weights.versions.close(keeps_gap=True)

    def end_update(self, is_partial: bool) -> str:
        """Return the version. With a gap the update stays open, and waiting requests stay."""
        if not self.is_update_open:
            raise EngineStateError("no weight update is open; call begin_weight_update() first")
        versions = self._weights.versions
        missing = versions.left_out() if versions.is_open else self._weights.names.parts
        if missing and not is_partial:
            gap = f"the update {versions.describe(missing)}"
        elif self._weights.invalid:
            gap = self._weights.name_invalid()
        else:
            self.is_update_open = False
            versions.close()
            return versions.version
        raise WeightUpdateError(f"{gap}. It stays open: send them, and end it again.")


class _ServingWriter(WeightWriter):
    """Drops stale KV and adapters ahead of each write, so an update may be cut off anywhere."""

    def __init__(
        self,
        manager: WeightManager,
        consensus: Consensus | None,
        options: UpdateOptions,
        head: DraftHead | None,
    ) -> None:
        super().__init__(manager.resident_weights(), consensus, options)
        self._adapter, self._forget_kv = manager.trainer_adapter, manager.forget_kv
        self._install_adapter: Callable[[], None] | None = None
        self._head = head
        self.written_head: DraftHead | None = None

    def _take_unused(self, given: str, tensor: Any) -> None:
        """At once, as no sample depends on the head, and an iterator may reuse its buffer."""
        if self._head and self._head.is_models_own(given):
            self.written_head = self._head
            self._head.write([(given, tensor)])

    def _prepare_adapter(self, factors: dict[str, Any]) -> None:
        self._install_adapter = self._adapter.prepare(paired(factors)) if factors else None

    def _before_write(self, parts: Sequence[str], is_first: bool) -> None:
        if is_first:
            self._forget_kv()
            if self._install_adapter:
                self._install_adapter()
        self._store.invalid.update(parts)
        if not self._install_adapter:
            self._adapter.drop_if_on(parts)
        if self._options.has_adapter:
            self._store.adapted.update(parts)
        else:
            self._store.adapted.difference_update(parts)
