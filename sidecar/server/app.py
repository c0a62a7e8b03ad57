"""The routes and what surrounds each request."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sidecar.server.access import Access
from sidecar.server.anthropic import routes as anthropic
from sidecar.server.episodes import routes as episodes
from sidecar.server.episodes.registry import Episodes
from sidecar.server.exchange import Exchanges
from sidecar.server.metrics import Metrics, Timing
from sidecar.server.native import calls, routers, status, texts, weights
from sidecar.server.openai import routes as openai
from sidecar.server.openai.api import Api
from sidecar.server.openai.fields import refusal
from sidecar.server.responses import error_response
from sidecar.server.service import Service
from sidecar.server.vllm import routes as vllm
from sidecar.version import __version__

ROUTERS = [
    each.router
    for each in (vllm, calls, texts, weights, status, routers, openai, anthropic, episodes)
]


def make_app(service: Service) -> FastAPI:
    # FastAPI's pages about the API load scripts from other hosts, so only the spec is served.
    app = FastAPI(title="sidecar", version=__version__, docs_url=None, redoc_url=None)
    app.state.service, app.state.metrics = service, Metrics()
    app.state.openai = Api(service)
    app.state.episodes = Episodes(service, app.state.openai.chats)
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    # The last is the outermost.
    app.add_middleware(Exchanges)
    app.add_middleware(Access, service)
    app.add_middleware(Timing, app.state.metrics)
    return app


async def _refuse(request: Request, problem: Exception) -> Response:
    if isinstance(problem, RequestValidationError):
        first = problem.errors()[0]
        problem = refusal(str(first["loc"][-1]), first["msg"])
    return error_response(problem, request.scope["path"])
