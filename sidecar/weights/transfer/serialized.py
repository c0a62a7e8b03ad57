"""Reads SGLang's `serialized_named_tensors`, a pickle, as data.

It is never unpickled. Its opcodes are listed and followed here, and a class or function that it
names stays a name, so nothing is imported or called.
"""

import base64
import pickletools
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from sidecar.errors import WeightUpdateError
from sidecar.weights.transfer.payload import MAX_TENSORS, Payload

MAX_BYTES = 32 * 2**20
MAX_OPCODES = 2**22  # over a payload and those nested in it

_REBUILD, _SIZE, _CLASS = "a tensor", "a size", "a class"
_ENTRY, _LOCAL = "metadata", "a shard list"
_RUNNER = "sglang.srt.model_executor.model_runner"
_MEANINGS = {
    "torch.multiprocessing.reductions.rebuild_cuda_tensor": _REBUILD,
    "sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified": _REBUILD,
    "torch.Size": _SIZE,
    "torch.Tensor": _CLASS,
    "torch.storage.TypedStorage": _CLASS,
    "torch.nn.parameter.Parameter": _CLASS,
    "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata": _ENTRY,
    f"{_RUNNER}.LocalSerializedTensor": _LOCAL,
    f"{_RUNNER}_components.weight_updater.LocalSerializedTensor": _LOCAL,
}
_DTYPES = {str(each) for each in vars(torch).values() if isinstance(each, torch.dtype)}
_REBUILD_ARGUMENTS = (
    "", "shape", "stride", "offset", "", "dtype", "device", "memory", "storage_bytes",
    "storage_offset_bytes", "", "counter_file", "counter_offset", "event", "needs_event_sync",
)  # fmt: skip

_LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES",
    "SHORT_BINBYTES", "NONE",
}  # fmt: skip
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False)
class _GlobalName:
    """A class or function that the pickle names, as what it stands for."""

    meaning: str


@dataclass(eq=False)
class _Record:
    """What a call or an instance would have been made from."""

    meaning: str
    fields: dict[str, Any] = field(default_factory=dict)


def read_serialized(text: str, is_bucket: bool) -> Payload:
    try:
        if len(text) > MAX_BYTES * 4 // 3 + 4:
            raise ValueError(f"it is longer than {MAX_BYTES} bytes")
        reader = _OpcodeReader()
        content = reader.read(base64.b64decode(text, validate=True))
        return msgspec.convert(_bucket(content) if is_bucket else _pairs(content, reader), Payload)
    except (ValueError, TypeError, LookupError, OverflowError, msgspec.ValidationError) as problem:
        raise WeightUpdateError(f"cannot read serialized_named_tensors: {problem}") from None


def _bucket(content: Any) -> dict[str, Any]:
    if not (isinstance(content, dict) and isinstance(content.get("metadata"), list)):
        raise ValueError("a flattened_bucket is a dict of flattened_tensor and metadata")
    flat = _fields(content.get("flattened_tensor"), _REBUILD)
    entries = [_fields(each, _ENTRY) for each in content["metadata"]]
    return {"handles": [("flattened_tensor", flat)], "bucket": entries}


def _pairs(content: Any, reader: "_OpcodeReader") -> dict[str, Any]:
    items = list(content.items()) if isinstance(content, dict) else content
    if not isinstance(items, list) or len(items) > MAX_TENSORS:
        raise ValueError(f"expected a list or a dict of at most {MAX_TENSORS} named tensors")
    handles = []
    for name, value in items:
        if isinstance(value, _Record) and value.meaning == _LOCAL:
            match value.fields.get("values"):
                case [bytes() as nested, *_]:
                    value = reader.read(nested)
                case _:
                    raise ValueError("a LocalSerializedTensor needs a value for each rank")
        handles.append((name, _fields(value, _REBUILD)))
    return {"handles": handles}


def _fields(value: Any, meaning: str) -> dict[str, Any]:
    if not (isinstance(value, _Record) and value.meaning == meaning):
        raise ValueError(f"expected {meaning}, and found a {type(value).__name__.strip('_')}")
    if len(value.fields) > len(_REBUILD_ARGUMENTS):
        raise ValueError(f"{meaning} has {len(value.fields)} fields")
    return value.fields


class _OpcodeReader:
    """Follows the opcodes of a pickle, and of those nested in it, within one budget."""

    def __init__(self) -> None:
        self._opcodes_left, self._bytes_left = MAX_OPCODES, 2 * MAX_BYTES

    def read(self, data: bytes) -> Any:
        self._bytes_left -= len(data)
        self._stacks: list[list[Any]] = [[]]  # a mark starts a new one
        self._memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(data):
            self._opcodes_left -= 1
            if min(self._opcodes_left, self._bytes_left) < 0:
                raise ValueError(f"it has over {MAX_OPCODES} opcodes, or nests too many bytes")
            self._follow(opcode.name, argument)
        ((content,),) = self._stacks
        return content

    def _follow(self, opcode: str, argument: Any) -> None:
        stack = self._stacks[-1]
        if opcode in _LITERALS or opcode in _CONSTANTS:
            return stack.append(_CONSTANTS.get(opcode, argument))
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._stacks.append([])
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode == "EMPTY_LIST" else {})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._take(int(opcode.removeprefix("TUPLE") or 0))
                self._stacks[-1].append(tuple(items))
            case "APPEND" | "APPENDS":
                items = self._take(int(opcode == "APPEND"))
                _of_type(self._stacks[-1][-1], list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 * (opcode == "SETITEM"))
                keys = [_of_type(key, str) for key in items[::2]]  # a tuple's hash would recurse
                _of_type(self._stacks[-1][-1], dict).update(zip(keys, items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if argument else self._take(2)
                stack.append(_look_up(".".join(_of_type(part, str)[:200] for part in parts)))
            case "REDUCE" | "NEWOBJ":
                named, arguments = self._take(2)
                stack.append(_describe(_of_type(named, _GlobalName), _of_type(arguments, tuple)))
            case "BUILD":
                (state,) = self._take(1)
                _of_type(stack[-1], _Record).fields = _of_type(state, dict)
            case _:
                raise ValueError(f"it uses the opcode {opcode}, which no list of tensors needs")

    def _take(self, count: int) -> list[Any]:
        """The last `count` items, or for 0, all since the last mark."""
        if not count:
            return self._stacks.pop()
        return [self._stacks[-1].pop() for _ in range(count)][::-1]


def _look_up(name: str) -> _GlobalName | str:
    if name in _DTYPES:
        return name
    if name not in _MEANINGS:
        raise ValueError(
            f"it names {name!r}, and only CUDA handles are read; send CPU tensors as safetensors"
        )
    return _GlobalName(_MEANINGS[name])


def _describe(named: _GlobalName, arguments: tuple[Any, ...]) -> Any:
    if named.meaning == _SIZE and len(arguments) == 1:
        return arguments[0]
    if named.meaning == _REBUILD and len(arguments) == len(_REBUILD_ARGUMENTS):
        pairs = zip(_REBUILD_ARGUMENTS, arguments, strict=True)
        return _Record(_REBUILD, {name: value for name, value in pairs if name})
    if named.meaning in (_ENTRY, _LOCAL) and not arguments:
        return _Record(named.meaning)
    raise ValueError(f"it makes {named.meaning} from {len(arguments)} arguments")


def _of_type(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"it has a {type(value).__name__} in the place of a {kind.__name__}")
    return value
