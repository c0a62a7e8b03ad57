"""The routes by which TRL describes, pauses and samples from a server, and loads its adapters."""

from typing import Literal

import msgspec
from fastapi import APIRouter, Response

from sidecar.errors import RequestError
from sidecar.protocol import control, weights
from sidecar.server.responses import json_response
from sidecar.server.routing import TheService, add_route
from sidecar.server.service import Service
from sidecar.server.vllm.generate import TokensBody, generate_tokens
from sidecar.version import __version__

router = APIRouter()

_VLLM_VERSION = "0.28.0"  # the first with sampling masks, for which TRL checks


class _Unload(msgspec.Struct):
    """The body of `/v1/unload_lora_adapter`."""

    lora_name: str


class _Load(_Unload):
    """The body of `/v1/load_lora_adapter`."""

    lora_path: str
    load_inplace: bool = False


@router.get("/version")
async def version() -> Response:
    """`version` is that of the vLLM whose API these routes follow."""
    return json_response({"version": _VLLM_VERSION, "sidecar_version": __version__})


@router.get("/get_world_size")
async def world_size(service: TheService) -> Response:
    return json_response({"world_size": service.config.tp_size})


@router.post("/pause")
async def pause(
    service: TheService, mode: Literal["abort", "keep"] = "abort", clear_cache: bool = True
) -> Response:
    """With "keep", requests go on after `/resume`: on their old KV unless `clear_cache` is set."""
    ours = "abort" if mode == "abort" else "retract" if clear_cache else "in_place"
    await service.call(control.PauseGeneration(ours))
    return json_response({"status": "paused"})


@router.post("/resume")
async def resume(service: TheService) -> Response:
    await service.call(control.ContinueGeneration())
    return json_response({"status": "resumed"})


@router.post("/init_weight_transfer_engine", include_in_schema=False)
async def refuse_weight_transfer() -> Response:
    raise RequestError(
        "this server does not take vLLM's weight transfer; call sidecar.integrations.trl."
        "use_sidecar(trainer), which sends the weights in its own way"
    )


async def _generate(service: Service, body: TokensBody) -> Response:
    return json_response(await generate_tokens(service, body))


async def _load(service: Service, body: _Load) -> Response:
    """`lora_path` is read by the server's machine."""
    loaded = (await service.call(control.GetState()))["lora_adapters"]
    if body.lora_name in loaded and not body.load_inplace:
        problem = f"the adapter {body.lora_name!r:.80} is loaded; unload it, or set load_inplace"
        raise RequestError(problem, "lora_name")
    call = weights.LoadLoraAdapter(body.lora_path, lora_name=body.lora_name)
    response = await _change(service, call)
    service.models.reserve(body.lora_name)
    return response


async def _unload(service: Service, body: _Unload) -> Response:
    return await _change(service, weights.UnloadLoraAdapter(lora_name=body.lora_name))


async def _change(service: Service, call: weights.AdapterCall) -> Response:
    with service.stamps.writing(call, None):
        return json_response(call.to_body(await service.call(call)))


add_route(router, TokensBody, _generate, ["/inference/v1/generate"])
add_route(router, _Load, _load, ["/v1/load_lora_adapter"])
add_route(router, _Unload, _unload, ["/v1/unload_lora_adapter"])
