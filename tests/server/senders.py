"""Payloads as slime and verl make them: real pickles, of stand-ins under SGLang's names."""

import base64
import pickle
import sys
import types
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.multiprocessing import reductions


@dataclass
class FlattenedTensorMetadata:
    __module__ = "sglang.srt.weight_sync.tensor_bucket"
    name: str
    shape: torch.Size
    dtype: torch.dtype
    start_idx: int
    end_idx: int
    numel: int


@dataclass
class LocalSerializedTensor:
    __module__ = "sglang.srt.model_executor.model_runner"
    values: list


def _rebuild_cuda_tensor_modified(*arguments):
    raise AssertionError("a payload was unpickled")


_rebuild_cuda_tensor_modified.__module__ = "sglang.srt.utils.patch_torch"


class Shared:
    """Pickles as a CUDA tensor does. With `uuid`, as it does once SGLang has patched torch."""

    def __init__(self, tensor, uuid=None):
        self.tensor, self.uuid = tensor, uuid

    def __reduce__(self):
        tensor = self.tensor
        if tensor.is_cuda:
            function, arguments = reductions.reduce_tensor(tensor)
        else:
            function, arguments = reductions.rebuild_cuda_tensor, (
                type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset(),
                torch.storage.TypedStorage, tensor.dtype, 0, b"m" * 66,
                tensor.untyped_storage().nbytes(), 512, False, b"/torch_0_0_0", 3, b"e" * 64, True,
            )  # fmt: skip
        if self.uuid:
            return _rebuild_cuda_tensor_modified, (*arguments[:6], self.uuid, *arguments[7:])
        return function, arguments


@contextmanager
def sglang_importable():
    modules = {}
    for each in (FlattenedTensorMetadata, LocalSerializedTensor, _rebuild_cuda_tensor_modified):
        steps = each.__module__.split(".")
        for name in (".".join(steps[: count + 1]) for count in range(len(steps))):
            modules.setdefault(name, types.ModuleType(name))
        setattr(modules[each.__module__], each.__name__, each)
    with mock.patch.dict(sys.modules, modules):
        yield


def dumps(content, protocol=4):
    with sglang_importable():
        return pickle.dumps(content, protocol)


def as_text(pickled):
    return base64.b64encode(pickled).decode()


def slimes_bucket(named_tensors, uuid=None, protocol=4):
    spans, metadata, start = [], [], 0
    for name, tensor in named_tensors:
        spans.append(tensor.detach().flatten().view(torch.uint8))
        end = start + tensor.nbytes
        metadata.append(
            FlattenedTensorMetadata(name, tensor.shape, tensor.dtype, start, end, end - start)
        )
        start = end
    flat = torch.cat(spans) if spans else torch.empty(0, dtype=torch.uint8)
    return dumps({"flattened_tensor": Shared(flat, uuid), "metadata": metadata}, protocol)


def verls_list(named_tensors, uuid=None, protocol=4):
    wrapped = [
        (name, LocalSerializedTensor([dumps(Shared(tensor, uuid), protocol)]))
        for name, tensor in named_tensors
    ]
    return dumps(wrapped, protocol)
