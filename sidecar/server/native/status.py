"""Routes that describe the server and its state."""

import asyncio
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from sidecar.errors import StepFault, Unavailable
from sidecar.protocol.control import GetServerInfo, GetState, Probe
from sidecar.server.responses import json_response
from sidecar.server.routing import TheService
from sidecar.server.service import Service
from sidecar.server.vllm.config import vllm_config

router = APIRouter()


@router.get("/health")
async def health(service: TheService) -> Response:
    """503 if the worker is dead, or if its last step failed. It never waits for the worker."""
    if problem := service.worker.death or service.worker.fault:
        raise Unavailable(problem)
    return Response()


@router.get("/health_generate")
async def health_generate(service: TheService) -> Response:
    """Waits for the engine's loop. If the engine is idle and ready, it also generates a token."""
    try:
        if await service.call(Probe()):
            service.worker.fault = None
    except StepFault as problem:
        service.worker.fault = str(problem)
    return await health(service)


@router.get("/get_server_info")
@router.get("/server_info")
async def server_info(
    service: TheService, config_format: Literal["json"] | None = None
) -> Response:
    info = await _info(service)
    return json_response({"vllm_config": vllm_config(info)} if config_format else info)


@router.get("/get_server_args")
async def server_args(service: TheService) -> Response:
    info = await _info(service)
    del info["internal_states"]
    return json_response(info)


@router.get("/get_model_info")
@router.get("/model_info")
async def model_info(service: TheService) -> Response:
    info = await _info(service)
    shown = ("model_path", "tokenizer_path", "served_model_name", "weight_version", "model_impl")
    return json_response(
        {key: info[key] for key in shown}
        | {
            "is_generation": not info["is_embedding"],
            "task": service.files.spec.task.kind,
            "model_type": service.files.spec.hf_config.model_type,
            "config_files": service.files.spec_sources,
        }
    )


@router.get("/get_memory_pool_size")
async def memory_pool_size(service: TheService) -> int:
    """The tokens that the KV pool holds."""
    return (await service.call(GetState()))["max_total_num_tokens"]


@router.get("/get_weight_version")
async def weight_version(service: TheService) -> Response:
    return json_response({"weight_version": (await service.call(GetState()))["weight_version"]})


@router.get("/v1/loads")
async def loads(service: TheService) -> Response:
    state = await service.call(GetState())
    counts = {key: value for key, value in state.items() if "num_" in key}
    return json_response({"loads": [{"dp_rank": 0, **counts}]})


@router.get("/get_load")
async def load(service: TheService) -> Response:
    """What SGLang's router balances by: `num_tokens`, the tokens that hold KV."""
    state = await service.call(GetState())
    counts = {
        "num_reqs": state["num_running_reqs"] + state["num_waiting_reqs"],
        "num_waiting_reqs": state["num_waiting_reqs"],
        "num_tokens": state["num_used_tokens"],
    }
    return json_response([{"dp_rank": 0, **counts}])


@router.get("/get_tokenizer_files")
async def tokenizer_files(service: TheService) -> Response:
    """Each file that transformers saves of the tokenizer, by name, in base64."""
    return json_response(await asyncio.to_thread(service.frontend.require_tokenizer().as_files))


@router.get("/metrics")
async def metrics(service: TheService, request: Request) -> Response:
    """In Prometheus's text format."""
    state = None if service.worker.death else await service.call(GetState())
    return request.app.state.metrics.render(state)


async def _info(service: Service) -> dict[str, Any]:
    options = msgspec.structs.asdict(service.options)
    del options["api_key"]
    return (
        options
        | await service.call(GetServerInfo())
        | {
            "served_model_name": service.model_name,
            "server_id": service.id,
            "gpu_uuid": service.resolved["gpu_uuid"],
            "worker_pid": service.worker.pid,
        }
    )
