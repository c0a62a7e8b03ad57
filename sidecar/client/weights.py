"""Sends a trainer's tensors to a server: all of one call in one request, so all or none apply."""

import functools
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import quote_plus

import msgspec
import safetensors.torch
import torch

from sidecar.client.codec import as_json
from sidecar.client.connection import Connection
from sidecar.core.adapter_loader import check_adapter_name
from sidecar.errors import ConfigError, RequestError, WeightUpdateError
from sidecar.memory.device import free_bytes
from sidecar.models.hf_config import Spec, read_spec
from sidecar.notices import warn
from sidecar.weights.lora.reader import check_adapter_config
from sidecar.weights.named_tensors import (
    check_format,
    check_pair,
    copied_pairs,
    drain_on_error,
    pairs_of,
    require_data,
    unchanged_on_error,
)
from sidecar.weights.names import WeightNames
from sidecar.weights.trainer import shards
from sidecar.weights.trainer.matching import ModelMatcher, matched_for_update
from sidecar.weights.trainer.module import ModuleTensors
from sidecar.weights.transfer import cuda_ipc
from sidecar.weights.transfer.bucket import FLATTENED, unflatten

_TRANSPORTS = ("auto", "cuda_ipc", "safetensors")
_UPDATE, _VERIFY = "/update_weights_from_tensor", "/verify_weights"
_LOAD_ADAPTER = "/load_lora_adapter_from_tensors"
_MAX_CONFIG_LENGTH = 50_000  # with the name, within the 64 KiB that a URL may have
_FILE_BYTES = 128 * 2**20  # of tensors on the host at a time
_CHUNK_BYTES = 2**20

_Pairs = Iterable[tuple[str, torch.Tensor]]


class WeightSender:
    def __init__(self, connection: Connection, transport: str) -> None:
        if transport not in _TRANSPORTS:
            raise ConfigError(f"weights_transport {transport!r:.40} is not one of {_TRANSPORTS}")
        self._connection, self._transport = connection, transport

    def from_tensors(self, given: Any, load_format: Any, is_partial: bool, version: Any) -> str:
        check_format(load_format, "direct", FLATTENED)
        if isinstance(given, torch.nn.Module):
            return self.from_model(given, version, shards.BUCKET_BYTES)
        with unchanged_on_error():
            pairs = unflatten(given) if load_format == FLATTENED else pairs_of(given)
        options: dict[str, Any] = {"partial": bool(is_partial), "weight_version": _label(version)}
        if load_format == FLATTENED and not pairs:
            options["load_format"] = load_format
        with drain_on_error(pairs):
            return self._send(_UPDATE, pairs, options)["message"]

    def from_model(self, model: torch.nn.Module, version: Any, bucket_bytes: int) -> str:
        with (
            matched_for_update(model, bucket_bytes, self._match) as module,
            drain_on_error(pairs := module.read()),
        ):
            options: dict[str, Any] = {"weight_version": _label(version)}
            if module.adapted:
                options["merged_adapter"] = True
            reply = self._send(_UPDATE, self._rounded(module, pairs), options)
        module.finish_passes()  # as many gathers as an engine makes, which other ranks expect
        return reply["message"]

    def adapter(self, name: Any, tensors: Any, config: Any, version: Any) -> dict[str, str]:
        with drain_on_error(tensors):
            with unchanged_on_error():
                check_adapter_name(name)
                check_adapter_config(config)
                options = {"lora_name": name, "config_dict": _for_a_url(config)}
                pairs = pairs_of(tensors)
            reply = self._send(_LOAD_ADAPTER, pairs, options | {"weight_version": _label(version)})
        return reply["loaded_adapters"]

    def draft_head(self, given: Any) -> str:
        with unchanged_on_error():
            pairs = copied_pairs(given)
        return self._send("/update_draft_weights", pairs, {})["message"]

    def differences(self, model: torch.nn.Module) -> list[str]:
        self._match(module := ModuleTensors(model))
        with drain_on_error(pairs := module.read()):
            found = set(self._send(_VERIFY, self._rounded(module, pairs), {}))
        return [name for name in module.wanted.values() if name in found]  # in the model's order

    def check_fit(self, model: torch.nn.Module) -> None:
        self._matcher.check_fit(model)

    @functools.cached_property
    def _server_args(self) -> dict[str, Any]:
        return self._connection.get("/get_server_args")

    @functools.cached_property
    def _matcher(self) -> ModelMatcher:
        """A module is rounded here, where it is known how it computes."""
        spec, args = read_model(self._connection.get("/get_model_info"))[0], self._server_args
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
            return list(rounded) if is_wanted or self._transport == "cuda_ipc" else rounded

    def _are_near(self, tensors: Iterable[torch.Tensor]) -> bool:
        devices = {tensor.device for tensor in tensors}
        return (
            self._transport == "auto"
            and bool(devices)
            and all(
                each.type == "cuda" and cuda_ipc.gpu_uuid(each) == self._server_args["gpu_uuid"]
                for each in devices
            )
        )

    def _send(self, path: str, pairs: Any, options: dict[str, Any]) -> Any:
        if isinstance(pairs, Collection):
            pairs = list(_checked(pairs))
            if self._transport == "cuda_ipc":
                return self._share(path, pairs, options)
            if self._are_near(tensor for _, tensor in pairs):
                try:
                    return self._share(path, pairs, options)
                except WeightUpdateError as problem:
                    if cuda_ipc.NOT_SHARED not in str(problem):
                        raise
                    warn(f"sending weights as safetensors from now on, which is slower: {problem}")
                    self._transport = "safetensors"
        elif self._transport == "cuda_ipc":
            raise WeightUpdateError("an iterator may reuse its buffer, so CUDA IPC needs a list")
        return self._upload(path, _checked(pairs), options)

    def _upload(self, path: str, pairs: _Pairs, options: dict[str, Any]) -> Any:
        return self._connection.upload(path, as_files(pairs), options)

    def _share(self, path: str, pairs: _Pairs, options: dict[str, Any]) -> Any:
        with unchanged_on_error():
            handles = cuda_ipc.share_all(pairs)
        return self._connection.post(path, cuda_ipc_tensors=msgspec.to_builtins(handles), **options)


def read_model(info: dict[str, Any]) -> tuple[Spec, WeightNames]:
    """From a server's `/get_model_info`."""
    files, embeds, impl = info["config_files"], info["task"] == "embed", info["model_impl"]
    spec = read_spec(files["config.json"], lambda name, *_: files.get(name), embeds, impl)
    return spec, WeightNames(spec.layout)


def _label(version: Any) -> str | None:
    return None if version is None else str(version)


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


def _checked(items: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """What cannot be sent at all. The server checks names, shapes and values."""
    with unchanged_on_error():
        for item in items:
            name, tensor = check_pair(item)
            require_data(name, tensor)
            yield name, tensor.detach()


def as_files(pairs: _Pairs) -> Iterator[bytes]:
    """Each tensor is copied before the next is taken, as an iterator may reuse its buffer."""
    held: dict[str, torch.Tensor] = {}
    num_bytes = 0
    for name, tensor in pairs:
        if name in held or num_bytes >= _FILE_BYTES:
            yield from _file(held)
            held, num_bytes = {}, 0
        held[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        num_bytes += tensor.nbytes
    yield from _file(held)


def _file(tensors: dict[str, torch.Tensor]) -> Iterator[bytes]:
    data = safetensors.torch.save(tensors)
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
