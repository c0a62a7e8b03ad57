"""Routes that pause, abort, flush, hand memory over, and profile."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from fastapi import APIRouter, Response

from sidecar.errors import NotFlushed, RequestError
from sidecar.runner.profiler import ProfileOptions
from sidecar.server.bodies import like
from sidecar.server.routing import Nothing, post
from sidecar.server.service import Service

router = APIRouter()


class PauseBody(msgspec.Struct):
    mode: Annotated[Any, like(Literal["abort", "retract", "in_place"])] = "abort"


@post(router, "/pause_generation")
async def pause_generation(service: Service, body: PauseBody) -> Any:
    await service.worker.invoke("pause", body.mode)
    return {"message": "generation is paused", "status": "ok"}


@post(router, "/continue_generation")
async def continue_generation(service: Service, body: Nothing) -> Any:
    await service.worker.invoke("go_on")
    return {"message": "generation goes on", "status": "ok"}


class AbortBody(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False


@post(router, "/abort_request")
async def abort_request(service: Service, body: AbortBody) -> Response:
    """The header `Sidecar-Aborted` has the number of samples that it ended."""
    count = await service.worker.invoke("abort", body.rid, body.abort_all)
    return Response(headers={"Sidecar-Aborted": str(count)})


@post(router, "/flush_cache", is_status=True, also_get=True)
async def flush_cache(service: Service, body: Nothing) -> Response:
    is_flushed, message = await service.worker.invoke("flush_cache")
    if not is_flushed:
        raise NotFlushed(message)
    return Response(message, media_type="text/plain")


class TagsBody(msgspec.Struct):
    tags: Annotated[Any, like(list[Literal["weights", "kv_cache", "cuda_graph"]])] = None


@post(router, "/release_memory_occupation")
async def release_memory_occupation(service: Service, body: TagsBody) -> None:
    await service.worker.invoke("release", body.tags)


@post(router, "/resume_memory_occupation")
async def resume_memory_occupation(service: Service, body: TagsBody) -> None:
    await service.worker.invoke("resume", body.tags)


class ProfileBody(ProfileOptions):
    IDLE: ClassVar = {"profile_by_stage": False}


@post(router, "/start_profile", is_status=True, also_get=True)
async def start_profile(service: Service, body: ProfileBody) -> Any:
    """`output_dir` lies within the server's `profile_dir`."""
    root = Path(service.options.profile_dir).expanduser().resolve()
    try:
        folder = (root / body.output_dir).resolve()
        folder.relative_to(root)
    except (OSError, ValueError, RuntimeError):
        raise RequestError(f"output_dir must lie within the server's profile_dir, {root}") from None
    options = msgspec.structs.asdict(body) | {"output_dir": str(folder)}
    await service.worker.invoke("start_profile", options)
    return {"success": True, "message": "the profile has started"}


@post(router, "/stop_profile", is_status=True, also_get=True)
async def stop_profile(service: Service, body: Nothing) -> Any:
    trace = await service.worker.invoke("stop_profile")
    return {"success": True, "message": "the trace is written", "trace": trace}
