"""The LoRA adapter that came unmerged with the trainer's model. It is part of the weights."""

from collections.abc import Collection, Mapping

from sidecar.errors import WeightUpdateError, name_some
from sidecar.ranks.group import Ranks
from sidecar.runner.replica import Replica
from sidecar.weights.bank import TRAINERS, Fused, adaptable_names, widened
from sidecar.weights.lora import Pair


class TrainersAdapter:
    """Every request uses it, and it goes when the weights that it adapts are replaced."""

    def __init__(self, replica: Replica, ranks: Ranks) -> None:
        self._replica, self._ranks = replica, ranks
        self.pairs: Mapping[str, Pair] = {}  # by the name of the weight
        self._checked: tuple[Mapping[str, Pair], Fused] | None = None

    def check(self, pairs: Mapping[str, Pair]) -> None:
        """Before an update's first write. Making room changes no result."""
        replica = self._replica
        if not (replica.adapters and replica.adapters.has_room_for(pairs)):
            if others := pairs.keys() - adaptable_names(replica.setup.spec):
                raise WeightUpdateError(f"no adapter can be served on {name_some(sorted(others))}")
            replica.make_bank(widened(replica.adapters and replica.adapters.limits, pairs))
            self._put(self.pairs, None)
        assert replica.adapters
        self._checked = pairs, replica.adapters.fuse(pairs)

    def follow(self, written: Collection[str], is_complete: bool) -> None:
        """After an update, whole or broken off. A weight that loses its adapter is invalid."""
        checked, self._checked = self._checked, None
        if not written:
            return
        weights = self._replica.weights
        old = {part for name in self.pairs for part in weights.names.parts_of[name]}
        if checked or not old.isdisjoint(written):
            weights.invalid |= old.difference(written)
            self.drop()
        if checked:
            weights.invalid.update(written)
            if is_complete:
                self._put(*checked)
                weights.invalid.difference_update(written)

    def drop(self) -> None:
        self.pairs, bank = {}, self._replica.adapters
        if bank and bank.trainers_slot is not None:
            bank.drop(TRAINERS)
            self._ranks.tell("drop_adapter", TRAINERS)

    def _put(self, pairs: Mapping[str, Pair], fused: Fused | None) -> None:
        if pairs and (bank := self._replica.adapters):
            bank.put(TRAINERS, "", fused := fused or bank.fuse(pairs))
            if self._ranks.size > 1:
                self._ranks.tell("put_adapter", TRAINERS, "", bank.pack(fused))
        self.pairs = pairs
