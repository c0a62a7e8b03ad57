"""`/weights_checker`: lets a trainer prove that its sync brings back every tensor, unchanged."""

import hashlib

import torch

from sidecar.core.core_thread import CoreThread
from sidecar.errors import EngineStateError, WeightUpdateError, name_some
from sidecar.protocol.weights import CheckWeights, WeightsReport
from sidecar.weights.store import WeightStore


class WeightChecker:
    """Remembers the weights by their hashes, so a snapshot takes no memory."""

    def __init__(self, core: CoreThread) -> None:
        self._core = core
        self._snapshot: dict[str, str] | None = None

    def call(self, call: CheckWeights) -> WeightsReport:
        with self._core.borrow(waits_for_requests=call.action == "reset_tensors") as core:
            weights = core.weight_manager.resident_weights()
            if call.action == "reset_tensors":
                weights.invalidate()
                weights.versions.close()
                return WeightsReport(success=True, message="every tensor must be sent again")
            if weights.invalid:
                raise EngineStateError(weights.name_invalid())
            hashes = {name: _hash(weights, name) for name in weights.names.parts}
        report = WeightsReport(success=True, message=f"{len(hashes)} tensors were read")
        if call.action == "snapshot":
            self._snapshot = hashes
        elif call.action == "compare":
            self._compare(hashes)
        else:
            whole = hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()
            report["ranks"] = [{"checksums": hashes, "per_gpu_checksum": whole}]
            report["per_engine_checksum"] = whole
        return report

    def _compare(self, hashes: dict[str, str]) -> None:
        if self._snapshot is None:
            raise EngineStateError('there is nothing to compare with; send "snapshot" first')
        if changed := [name for name, each in hashes.items() if each != self._snapshot[name]]:
            raise WeightUpdateError(
                f"{len(changed)} of {len(hashes)} tensors differ from the snapshot: "
                f"{name_some(changed)}"
            )


def _hash(weights: WeightStore, name: str) -> str:
    """Of the whole tensor in fp32, however it is split over ranks."""
    values = weights.first_rows(name, weights.shapes[name][0])
    # A copy, since memory that numpy has seen can never be released.
    return hashlib.sha256(values.to("cpu", torch.float32, copy=True).numpy().data).hexdigest()
