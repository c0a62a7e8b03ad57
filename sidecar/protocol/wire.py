"""The messages between a frontend and a core in another process. They are msgpack, not pickles."""

from array import array
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np

from sidecar.errors import ErrorInfo
from sidecar.notices import warn
from sidecar.protocol.control import BackendControl
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.outputs import EngineOutput
from sidecar.protocol.replicas import Relabel
from sidecar.protocol.weights import WeightCall

STARTED = 0  # the id of the outcome that tells how a worker's start went

BackendCall = BackendControl | WeightCall | Relabel
_FIELDS = msgspec.structs.fields(EngineRequest)


class _Message(msgspec.Struct, tag=True, array_like=True):
    """The base of all messages, in either direction."""

    id: int  # of the call


class _Array(msgspec.Struct, array_like=True):
    """An array of numpy's or of Python's, as its bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class _Distinct:
    """Numbers objects by their identity, so that one which requests share is sent once."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def number(self, value: Any) -> int:
        if (number := self._numbers.setdefault(id(value), len(self.objects))) == len(self.objects):
            self.objects.append(value)
        return number


class Submit(_Message):
    """Requests, as a column for each field of `EngineRequest`. What they share stays shared."""

    columns: list[tuple[msgspec.Raw, list[int]]]  # the distinct values, and each request's
    arrays: list[_Array]  # which the values refer to by number

    @classmethod
    def pack(cls, call: int, requests: list[EngineRequest]) -> Self:
        arrays, columns = _Distinct(), []
        encoder = msgspec.msgpack.Encoder(enc_hook=partial(_refer, arrays))
        for column in zip(*map(msgspec.structs.astuple, requests), strict=True):
            numbers = [*map((values := _Distinct()).number, column)]
            columns.append((msgspec.Raw(encoder.encode(values.objects)), numbers))
        listed = map(np.asarray, arrays.objects)
        return cls(call, columns, [_Array(a.dtype.str, a.shape, bytearray(a.data)) for a in listed])

    def unpack(self) -> list[EngineRequest]:
        def read(code: int, number: memoryview) -> Any:
            dtype, shape, data = msgspec.structs.astuple(self.arrays[int.from_bytes(number)])
            return np.frombuffer(data, dtype).reshape(shape) if code else array("i", data)

        columns = []
        for field, (data, numbers) in zip(_FIELDS, self.columns, strict=True):
            kind: Any = list.__class_getitem__(field.type)
            values = msgspec.msgpack.decode(data, type=kind, ext_hook=read)
            columns.append([values[number] for number in numbers])
        return [*map(EngineRequest, *columns)]


def _refer(arrays: _Distinct, value: Any) -> msgspec.msgpack.Ext:
    if not isinstance(value, array | np.ndarray):
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return msgspec.msgpack.Ext(int(isinstance(value, np.ndarray)), arrays.number(value).to_bytes(4))


class Invoke(_Message):
    """A call for the backend."""

    call: BackendCall
    tensors: Any = None  # the `Payload` that stands for the call's `named_tensors`


class Cancel(_Message):
    """The caller of a `Submit` or an `Invoke` has left."""


class Outcome(_Message):
    """The one answer to a `Submit` or an `Invoke`."""

    result: Any = None
    error: ErrorInfo | None = None
    warnings: list[str] = []

    def read(self) -> Any:
        """Warn, and raise or return, as if the call had been served here."""
        for each in self.warnings:
            warn(each)
        if self.error:
            raise self.error.error()
        return self.result


class Report(_Message):
    """For the sink of a `Submit`: a request's output, or the error that ends the call."""

    output: EngineOutput | None = None
    error: ErrorInfo | None = None

    @classmethod
    def of(cls, id: int, report: EngineOutput | Exception) -> Self:
        if isinstance(report, EngineOutput):
            return cls(id, report)
        return cls(id, error=ErrorInfo.of(report))

    def read(self) -> EngineOutput | Exception:
        if self.error:
            return self.error.error()
        assert self.output
        return self.output


ToWorker = Submit | Invoke | Cancel
FromWorker = Outcome | Report
