"""The LoRA adapter that came unmerged with the trainer's model. It is part of the weights."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from sidecar.distributed import orders
from sidecar.distributed.group import Ranks
from sidecar.errors import WeightUpdateError, name_some
from sidecar.runner.executor import Executor
from sidecar.weights.lora import bank
from sidecar.weights.lora.reader import LoraPair


class TrainerAdapter:
    """Serves the trainer's adapter to every request, until the weights under it are replaced."""

    def __init__(self, executor: Executor, ranks: Ranks) -> None:
        self._executor, self._weights, self._ranks = executor, executor.weights, ranks
        self.pairs: Mapping[str, LoraPair] = {}  # by the name of the weight
        self._parts: set[str] = set()  # of those weights

    def prepare(self, pairs: Mapping[str, LoraPair]) -> Callable[[], None]:
        """Check a new adapter and make room for it, which changes no result. Return its loader."""
        executor = self._executor
        if not (executor.adapters and executor.adapters.has_room_for(pairs)):
            if others := pairs.keys() - bank.adaptable_names(executor.resolved.spec):
                raise WeightUpdateError(f"no adapter can be served on {name_some(sorted(others))}")
            limits = executor.adapters.limits if executor.adapters else None
            try:
                executor.make_bank(bank.widened(limits, pairs))
            finally:
                if self.pairs:  # the old one serves until the update is known to be good
                    self._put(self._bank.fuse(self.pairs))
        kept = {name: LoraPair(*both, 1.0) for name, both in bank.on_host(pairs).items()}
        return partial(self._replace, kept, self._bank.fuse(pairs))

    def _replace(self, pairs: Mapping[str, LoraPair], fused: bank.FusedLora) -> None:
        """The weights under the old one and the new one are invalid until they are written."""
        self._drop()
        self._parts = {part for name in pairs for part in self._weights.names.parts_of[name]}
        self._weights.invalid |= self._parts
        self.pairs = pairs
        self._put(fused)

    def drop_if_on(self, parts: Collection[str]) -> None:
        """Drop the adapter if it adapts any of `parts`, which are about to come without it."""
        if not self._parts.isdisjoint(parts):
            self._drop()

    def make_way(self) -> None:
        """Hand the bank to the adapters that users load, which use the engine's own precision."""
        self._drop()  # its weights are released
        limits = self._executor.resolved.lora
        if limits and self._bank.limits.sum_dtype != limits.sum_dtype:
            self._executor.make_bank(self._bank.limits._replace(sum_dtype=limits.sum_dtype))

    @property
    def _bank(self) -> bank.AdapterBank:
        assert self._executor.adapters
        return self._executor.adapters

    def _drop(self) -> None:
        self._weights.invalid |= self._parts
        if self.pairs and self._bank.trainer_slot is not None:
            self._bank.drop(bank.TRAINER_ADAPTER)
            self._ranks.tell(orders.DropAdapter(bank.TRAINER_ADAPTER))
        self.pairs, self._parts = {}, set()

    def _put(self, fused: bank.FusedLora) -> None:
        self._bank.put(bank.TRAINER_ADAPTER, "", fused)
        if self._ranks.size > 1:
            self._ranks.tell(orders.PutAdapter(bank.TRAINER_ADAPTER, "", self._bank.pack(fused)))
