"""What rank 0 tells the other ranks to do. `tensor_parallel/follower.py` carries each order out."""

from functools import reduce
from operator import or_
from typing import Any, ClassVar

import msgspec

ORDERS, UPDATE_GROUP_ORDERS = "orders", "update group orders"  # lanes


class Order(msgspec.Struct, tag=True, array_like=True):
    lane: ClassVar[str] = ORDERS


class Step(Order):
    packed_batch: Any  # see `runner/batch_codec.py`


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


class UpdateGroupOrder(Order):
    """Carried out on a thread of its own, since it waits for a trainer while steps go on."""

    lane = UPDATE_GROUP_ORDERS


class JoinUpdateGroup(UpdateGroupOrder):
    options: Any  # a `GroupOptions`


class ReceiveBroadcasts(UpdateGroupOrder):
    group_name: str
    sizes: list[int]


class LeaveUpdateGroup(UpdateGroupOrder):
    group_name: str


_KINDS = Order.__subclasses__() + UpdateGroupOrder.__subclasses__()
decode = msgspec.msgpack.Decoder(reduce(or_, _KINDS)).decode
