"""Routes that update and read the weights, and that load and unload LoRA adapters."""

import asyncio
from typing import Any, get_args

from fastapi import APIRouter

from sidecar.protocol import weights
from sidecar.server.native.tensors import add_tensor_route
from sidecar.server.routing import add_route
from sidecar.server.service import Service
from sidecar.weights.transfer.payload import Payload

router = APIRouter()


async def _send(service: Service, call: Any, tensors: Payload | None = None) -> Any:
    if not isinstance(call, weights.LoadLoraAdapter | weights.LoadLoraAdapterFromTensors):
        return await service.worker.call(call, tensors)
    try:
        loaded = await service.worker.call(call, tensors)
    except asyncio.CancelledError:
        service.models.reserve(call.lora_name)  # a caller who has left may still have loaded it
        raise
    service.models.reserve(call.lora_name)
    return loaded


for kind in get_args(weights.WeightCall):
    (add_tensor_route if issubclass(kind, weights.TensorCall) else add_route)(router, kind, _send)
add_route(router, weights.UpdateWeightsFromDisk, paths=["/update_weights"])
