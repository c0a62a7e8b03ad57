"""What rank 0 tells the other ranks to do. `tensor_parallel/follower.py` carries each order out."""

from functools import reduce
from operator import or_
from typing import Any

import msgspec

from sidecar.protocol.weights import InitWeightsUpdateGroup

ORDERS = "orders"  # their lane


class Order(msgspec.Struct, tag=True, array_like=True):
    """A message from rank 0 to all others, which follow them in the order sent."""


class Step(Order):
    """Run a batch's forward pass."""

    packed_batch: Any  # from `Batch.pack`


class ComputeLogits(Order):
    """Compute your share of the vocabulary, for hidden states that rank 0 broadcasts."""

    num_rows: int


class WriteWeight(Order):
    """Keep your shard of the tensor that is broadcast next."""

    name: str
    is_quantized: bool = False  # then its values come, and its scales


class CompareWeight(Order):
    """Say whether you hold your shard of the tensor that is broadcast next."""

    name: str


class ReadWeight(Order):
    """Give your part of a tensor's first rows."""

    name: str
    num_rows: int


class GatherTable(Order):
    """Give your rows of the embedding or the output layer."""

    name: str


class FinishWrites(Order):
    """Answer once your writes have reached the device."""


class FinishLoading(Order):
    """The first weights are complete: go on with your start."""


class Refresh(Order):
    """Redo what depends on the weights."""


class Release(Order):
    """Give back the memory of these tags."""

    tags: set[str]


class Resume(Order):
    """Take back the memory of these tags."""

    tags: set[str]


class MakeBank(Order):
    """Allocate room for LoRA adapters."""

    limits: Any  # a `LoraLimits`


class PutAdapter(Order):
    """Load your shard of a LoRA adapter."""

    name: str
    source: str
    factors: list[bytes]


class DropAdapter(Order):
    """Unload a LoRA adapter."""

    name: str


class JoinUpdateGroup(Order):
    """Join a trainer's update group, at your own rank."""

    options: InitWeightsUpdateGroup


class ReceiveBroadcasts(Order):
    """Take part in a trainer's broadcasts of so many bytes each."""

    group_name: str
    sizes: list[int]


class LeaveUpdateGroup(Order):
    """Leave a trainer's update group."""

    group_name: str


decode = msgspec.msgpack.Decoder(reduce(or_, Order.__subclasses__())).decode
