"""The engine as the routes see it: a frontend in this process, and a backend in the worker."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import Any

from sidecar.config import EngineConfig
from sidecar.errors import RequestError, Unavailable
from sidecar.frontend.frontend import Frontend
from sidecar.frontend.pending_call import PendingCall
from sidecar.frontend.prompts import is_nested
from sidecar.protocol.control import SessionCall
from sidecar.protocol.generate import Generate, SequenceCall
from sidecar.protocol.replies import Reply
from sidecar.server.model_names import ModelNames
from sidecar.server.options import ServerOptions
from sidecar.server.stamps import Stamps
from sidecar.server.worker.link import WorkerLink
from sidecar.weights.checkpoint.model_files import ModelFiles


class Service:
    """Serves the routes' calls. Cancelling a task that awaits one ends its requests."""

    def __init__(
        self, config: EngineConfig, options: ServerOptions, worker: WorkerLink, scratch: Path
    ) -> None:
        self.config, self.options, self.worker = config, options, worker
        self.scratch = scratch  # a private folder, which goes when the server does
        self.files = ModelFiles(config)
        self.most_update_bytes = self.files.spec.layout.most_update_bytes
        self.resolved = worker.wait_until_ready()
        self.model_name = options.served_model_name or config.model_path
        self.models = ModelNames(config, self.model_name, worker)
        self.id = uuid.uuid4().hex
        self.has_stopped = False
        self.stamps = Stamps(config.adapter_paths)
        length = self.resolved["context_length"]
        self.frontend = Frontend(config, self.files, worker, length, options.max_batch_size)

    async def call(self, call: Any) -> Any:
        """Calls with sequences or sessions are the frontend's, and all others the worker's."""
        if isinstance(call, SequenceCall):
            return await (await self._admit(call)).async_gather()
        if isinstance(call, SessionCall):
            return self.frontend.sessions.call(call)
        return await self.worker.call(call)

    async def stream(
        self, call: Generate, is_incremental: bool = False
    ) -> AsyncGenerator[Reply, None]:
        """The core has taken the requests when this returns. Close the result."""
        pending = await self._admit(call, is_incremental)
        return await pending.async_stream(lambda: self.has_stopped)

    async def _admit(self, given: SequenceCall, is_incremental: bool = False) -> PendingCall:
        """Submit the result before awaiting anything, or the queue's limit could be passed."""
        prepare = partial(self.frontend.prepare, given, is_incremental)
        call = prepare() if _is_light(given) else await asyncio.to_thread(prepare)
        if self.has_stopped:
            raise Unavailable("the server is stopping")
        limit, queued = self.options.max_queued_requests, self.worker.num_unfinished
        if call.num_samples > limit:
            raise RequestError(
                f"{call.num_samples} samples exceed max_queued_requests ({limit})", "n"
            )
        if queued + call.num_samples > limit:
            raise Unavailable(
                f"the queue is full: {queued} samples are unfinished, and max_queued_requests is "
                f"{limit}; try again later"
            )
        return call


def _is_light(given: SequenceCall) -> bool:
    """One sample of ids is quicker to check than to hand to a thread."""
    if not isinstance(given, Generate):
        return False
    params = given.sampling_params
    is_one = isinstance(params, dict) and params.get("n") in (None, 1)
    is_one = is_one and given.image_data is None and given.video_data is None
    return is_one and given.input_ids is not None and not is_nested(given.input_ids)
