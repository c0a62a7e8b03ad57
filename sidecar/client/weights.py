"""Sends a trainer's tensors to a server: all of one call in one request, so all or none apply."""

import functools
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote_plus

import safetensors.torch
import torch
from msgspec.structs import replace

from sidecar.client.codec import as_json
from sidecar.client.loop import LoopThread
from sidecar.client.tee import Tee
from sidecar.client.transport import SharedTensors, Transport
from sidecar.core.adapter_loader import check_adapter_name
from sidecar.errors import ConfigError, NotShared, RequestError, WeightUpdateError
from sidecar.memory.device import free_bytes
from sidecar.models.hf_config import Spec, read_spec
from sidecar.notices import warn
from sidecar.protocol import weights as calls
from sidecar.protocol.call import Call
from sidecar.protocol.control import GetServerInfo
from sidecar.protocol.replicas import GetModelInfo
from sidecar.weights.checkpoint.draft_checkpoint import storable
from sidecar.weights.lora.reader import check_adapter_config
from sidecar.weights.named_tensors import (
    check_pair,
    copied_pairs,
    drain_on_error,
    pairs_of,
    require_data,
    unchanged_on_error,
)
from sidecar.weights.trainer import shards
from sidecar.weights.trainer.matching import ModelMatcher, matched_for_update
from sidecar.weights.trainer.module import ModuleTensors
from sidecar.weights.transfer import cuda_ipc
from sidecar.weights.transfer.bucket import FLATTENED, unflatten

_WAYS = ("auto", "cuda_ipc", "safetensors")
_MAX_CONFIG_LENGTH = 50_000  # with the name, within the 64 KiB that a URL may have
_FILE_BYTES = 128 * 2**20  # of tensors on the host at a time
_CHUNK_BYTES = 2**20

_Pairs = Iterable[tuple[str, torch.Tensor]]


class WeightSender:
    """Serves the calls that bring tensors or a module, as files or as CUDA IPC handles."""

    def __init__(self, transport: Transport, loop: LoopThread, way: str) -> None:
        if way not in _WAYS:
            raise ConfigError(f"weights_transport {way!r:.40} is not one of {_WAYS}")
        self._transport, self._loop, self._way = transport, loop, way

    def call(self, call: Call[Any]) -> Any:
        match call:
            case calls.UpdateWeightsFromTensor(given):
                is_bucket = call.load_format == FLATTENED
                with unchanged_on_error():
                    pairs = unflatten(given) if is_bucket else pairs_of(given)
                load_format = FLATTENED if is_bucket and not pairs else None
                with drain_on_error(pairs):
                    return self._send(replace(call, load_format=load_format), pairs)
            case calls.UpdateWeightsFromModel():
                return self._from_model(call)
            case calls.LoadLoraAdapterFromTensors(given, config):
                with drain_on_error(given):
                    with unchanged_on_error():
                        check_adapter_name(call.lora_name)
                        check_adapter_config(config)
                        call = replace(call, config_dict=_for_a_url(config))
                        pairs = pairs_of(given)
                    return self._send(call, pairs)
            case calls.UpdateDraftWeights(given):
                with unchanged_on_error():
                    pairs = [storable(*check_pair(each)) for each in copied_pairs(given)]
                return self._send(call, pairs)
            case calls.VerifyModel(model):
                self._match(module := ModuleTensors(model))
                with drain_on_error(pairs := module.read()):
                    found = set(self._send(calls.VerifyWeights(), self._rounded(module, pairs)))
                return [name for name in module.wanted.values() if name in found]  # in their order
            case calls.CheckModel(model):
                return self._matcher.check_fit(model)

    def _from_model(self, call: calls.UpdateWeightsFromModel) -> str:
        with (
            matched_for_update(call.model, call.bucket_bytes, self._match) as module,
            drain_on_error(pairs := module.read()),
        ):
            update = calls.UpdateWeightsFromTensor(
                has_adapter=bool(module.adapted), weight_version=call.weight_version
            )
            message = self._send(update, self._rounded(module, pairs))
        module.finish_passes()  # as many gathers as an engine makes, which other ranks expect
        return message

    @functools.cached_property
    def _server_args(self) -> dict[str, Any]:
        return self._loop.run(self._transport.call(GetServerInfo()))

    @functools.cached_property
    def _matcher(self) -> ModelMatcher:
        """A module is rounded here, where it is known how it computes."""
        spec = read_model(self._loop.run(self._transport.call(GetModelInfo())))
        args = self._server_args
        return ModelMatcher(spec, getattr(torch, args["dtype"]), args["trainer_dtype"])

    def _match(self, module: ModuleTensors) -> None:
        self._matcher.match(module)

    def _rounded(self, module: ModuleTensors, pairs: _Pairs) -> _Pairs:
        """A list if they can go as handles, which need all tensors to exist together."""
        rounding = self._matcher.rounding
        rounded = ((name, rounding.unbiased(name, tensor)) for name, tensor in pairs)
        parameters = [each for path in module.wanted for each in module.sources[path].parameters]
        is_wanted = not shards.is_sharded(module.sources) and self._are_near(parameters)
        if is_wanted and (module.adapted or any(p.dtype != rounding.dtype for p in parameters)):
            copies = self._matcher.layout.numel * rounding.dtype.itemsize
            is_wanted = copies < free_bytes(parameters[0].device) // 2
        with unchanged_on_error():
            return list(rounded) if is_wanted or self._way == "cuda_ipc" else rounded

    def _are_near(self, tensors: Iterable[torch.Tensor]) -> bool:
        devices = {tensor.device for tensor in tensors}
        return (
            self._way == "auto"
            and bool(devices)
            and all(
                each.type == "cuda" and cuda_ipc.gpu_uuid(each) == self._server_args["gpu_uuid"]
                for each in devices
            )
        )

    def _send(self, call: Any, pairs: Any) -> Any:
        if isinstance(pairs, Collection):
            pairs = list(sendable(pairs))
            if self._way == "cuda_ipc":
                return self._share(call, pairs)
            if self._are_near(tensor for _, tensor in pairs):
                try:
                    return self._share(call, pairs)
                except NotShared as problem:
                    warn(f"sending weights as safetensors from now on, which is slower: {problem}")
                    self._way = "safetensors"
        elif self._way == "cuda_ipc":
            raise WeightUpdateError("an iterator may reuse its buffer, so CUDA IPC needs a list")
        return self._upload(call, sendable(pairs))

    def _upload(self, call: Any, pairs: _Pairs) -> Any:
        """`pairs` is read once and on this thread, as it may run the trainer's collectives."""
        call = replace(call, named_tensors=(tee := Tee()))
        with closing(self._loop.job(self._transport.call(call))) as job:
            job.start(tee.give_up)
            for chunk in itertools.chain(_as_files(pairs, tee.names), [None]):
                if not self._loop.run(tee.put(chunk)):
                    break
            return job.result()

    def _share(self, call: Call[Any], pairs: _Pairs) -> Any:
        """A handle counts one receiver, so each server gets its own."""
        shared = SharedTensors([name for name, _ in pairs], [])
        try:
            for _ in range(self._transport.num_servers):
                with unchanged_on_error():
                    shared.unsent.append(cuda_ipc.share_all(pairs))
            return self._loop.run(self._transport.call(replace(call, named_tensors=shared)))
        finally:
            with suppress(IndexError):  # the loop may still be taking them, after Ctrl-C
                while True:
                    cuda_ipc.give_back([handle for _, handle in shared.unsent.pop()])


def read_model(info: dict[str, Any]) -> Spec:
    """From a server's `/get_model_info`."""
    files, embeds, impl = info["config_files"], info["task"] == "embed", info["model_impl"]
    return read_spec(files["config.json"], lambda name, *_: files.get(name), embeds, impl)


def _for_a_url(config: Any) -> dict[str, Any]:
    """Beside safetensors, it travels in the URL."""
    try:
        text = as_json("config_dict", config)
    except RequestError as problem:
        raise WeightUpdateError(str(problem)) from None
    if (length := len(quote_plus(text))) > _MAX_CONFIG_LENGTH:
        raise WeightUpdateError(
            f"config_dict takes {length} characters in a URL, and the limit is "
            f"{_MAX_CONFIG_LENGTH}; save the adapter, and call load_lora_adapter"
        )
    return json.loads(text)


def sendable(items: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """What cannot be sent at all. The server checks names, shapes and values."""
    with unchanged_on_error():
        for item in items:
            name, tensor = check_pair(item)
            require_data(name, tensor)
            yield name, tensor.detach()


def _as_files(pairs: _Pairs, names: list[str]) -> Iterator[bytes]:
    """Each tensor is copied before the next is taken, as an iterator may reuse its buffer."""
    held: dict[str, torch.Tensor] = {}
    num_bytes = 0
    for name, tensor in pairs:
        if name in held or num_bytes >= _FILE_BYTES:
            yield from _file(held)
            held, num_bytes = {}, 0
        held[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        num_bytes += tensor.nbytes
        names.append(name)
    yield from _file(held)


def _file(tensors: dict[str, torch.Tensor]) -> Iterator[bytes]:
    data = safetensors.torch.save(tensors)
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
