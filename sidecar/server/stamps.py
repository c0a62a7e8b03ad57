"""Records which of a router's updates the weights and each adapter stem from.

A version cannot tell that: its sender picks it, and a restarted server counts from the start. The
record is kept here, so that several routers can share a server.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sidecar.core.adapter_loader import is_adapter_name
from sidecar.errors import InternalError, SidecarError, Unavailable, WeightsIncomplete
from sidecar.protocol import weights
from sidecar.protocol.replicas import WEIGHTS

_BROKE_OFF = WeightsIncomplete | InternalError | Unavailable  # any other error is a refusal


class Stamps:
    """A stamp is None after a change that came without one, or that may have written a part."""

    def __init__(self, adapters: Iterable[str]) -> None:
        self.held: dict[str, int | None] = dict.fromkeys([WEIGHTS, *adapters], 0)
        self.arriving: dict[str, int] = {}  # of the updates that are under way

    @contextmanager
    def expecting(self, call: Any, stamp: int | None) -> Iterator[None]:
        """Around all of a call's handling, its upload included."""
        if (key := _key_of(call)) is not None and stamp is not None:
            self.arriving[key] = stamp
        try:
            yield
        finally:
            if key in self.arriving and self.arriving[key] == stamp:
                del self.arriving[key]

    @contextmanager
    def writing(self, call: Any, stamp: int | None) -> Iterator[None]:
        """Around the worker's part of a call."""
        key = _key_of(call)
        before = {key: self.held[key]} if key in self.held else {}
        unknown = dict.fromkeys(before)
        if stamp is None:  # now, as replies from the new weights may overtake its answer
            self.held |= unknown
        try:
            yield
        except BaseException as problem:
            if isinstance(problem, _BROKE_OFF) or not isinstance(problem, SidecarError):
                self.held |= unknown
            elif stamp is None:
                self.held |= before
            raise
        if stamp is None or key is None:
            self.held |= unknown
        elif isinstance(call, weights.UnloadLoraAdapter):
            self.held.pop(key, None)
        else:
            self.held[key] = stamp


def _key_of(call: Any) -> str | None:
    """What the call changes, if that has a stamp."""
    if isinstance(call, weights.AdapterCall) and is_adapter_name(call.lora_name):
        return call.lora_name
    if isinstance(call, weights.CheckWeights):
        return WEIGHTS if call.action == "reset_tensors" else None
    is_update = isinstance(call, weights.WeightUpdate | weights.UpdateWeightsFromDisk)
    return WEIGHTS if is_update else None
