"""What rank 0 tells the other ranks to do. `tensor_parallel/follower.py` carries each order out."""

from functools import reduce
from operator import or_
from typing import Any

import msgspec

from sidecar.protocol.weights import InitWeightsUpdateGroup

ORDERS = "orders"  # their lane


class Order(msgspec.Struct, tag=True, array_like=True): ...


class Step(Order):
    packed_batch: Any  # from `Batch.pack`


class ComputeLogits(Order):
    num_rows: int


class WriteWeight(Order):
    name: str  # a broadcast of the tensor follows


class CompareWeight(Order):
    name: str  # a broadcast of the tensor follows


class ReadWeight(Order):
    name: str
    num_rows: int


class FinishWrites(Order): ...


class FinishLoading(Order): ...


class Refresh(Order): ...


class Release(Order):
    tags: set[str]


class Resume(Order):
    tags: set[str]


class MakeBank(Order):
    limits: Any  # a `LoraLimits`


class PutAdapter(Order):
    name: str
    source: str
    factors: list[bytes]


class DropAdapter(Order):
    name: str


class JoinUpdateGroup(Order):
    options: InitWeightsUpdateGroup


class ReceiveBroadcasts(Order):
    group_name: str
    sizes: list[int]


class LeaveUpdateGroup(Order):
    group_name: str


decode = msgspec.msgpack.Decoder(reduce(or_, Order.__subclasses__())).decode
