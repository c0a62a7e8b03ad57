"""Prometheus metrics: of the engine, read when they are asked for, and of HTTP, as it happens."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidecar.server.vllm.gauges import vllm_gauges

_BUCKETS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_CLIENT_LEFT = 499  # as nginx logs it
_GAUGES = {
    "num_running_reqs": "Samples that hold KV",
    "num_waiting_reqs": "Samples that wait for KV",
    "num_used_tokens": "Tokens of KV that running samples hold",
    "num_cached_tokens": "Tokens of KV in the radix cache",
    "max_total_num_tokens": "Tokens that the KV pool holds",
    "is_paused": "1 while generation is paused",
}
_TOKEN_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished samples",
    "cached_tokens": "Prompt tokens that finished samples did not compute",
    "completion_tokens": "Output tokens of finished samples",
}


class Metrics(Collector):
    """What `/metrics` shows."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._state: dict[str, Any] | None = None
        self.http_seconds = Histogram(
            "sidecar_http_request_seconds", "From a request's start to its response's end",
            ["route", "status"], buckets=_BUCKETS_S, registry=self._registry,
        )  # fmt: skip
        self._registry.register(self)

    def render(self, state: dict[str, Any] | None) -> Response:
        """`state` is the core's, or None if the worker is dead."""
        self._state = state
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        state = self._state
        yield GaugeMetricFamily("sidecar_worker_up", "1 while the worker lives", bool(state))
        if not state:
            return
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"sidecar_{name}", meaning, state[name])
        for name, meaning in _TOKEN_COUNTERS.items():
            yield CounterMetricFamily(f"sidecar_{name}", meaning, state["totals"].get(name, 0))
        finished = CounterMetricFamily("sidecar_samples", "Finished samples", labels=["reason"])
        for reason in ("stop", "length", "abort"):
            finished.add_metric([reason], state["totals"].get(f"finished_by_{reason}", 0))
        yield finished
        yield from vllm_gauges(state)


class Timing:
    """Middleware that records how long each request took."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), _CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        await self._app(scope, receive, send_and_note)
        route = getattr(scope.get("route"), "path", "other")  # never the caller's own text
        self._metrics.http_seconds.labels(route, status).observe(time.perf_counter() - started)
