"""A server whose worker and HTTP loop are threads of the test, with real sockets between them.

It starts in a fraction of a second, and a test can reach into it.
"""

import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import msgspec
import uvicorn

import sidecar
from sidecar.config import EngineConfig
from sidecar.server.app import make_app
from sidecar.server.options import parse_arguments
from sidecar.server.run import bind
from sidecar.server.service import Service
from sidecar.workers.channel import Channel
from sidecar.workers.link import WorkerLink
from sidecar.workers.worker import start_worker


class WorkerThread(threading.Thread):
    """Stands in for the worker's process."""

    pid = 0

    def __init__(self, module, orders):
        super().__init__(daemon=True)
        self.channel = Channel(orders["folder"], is_worker=True)
        self.worker = start_worker(msgspec.convert(orders["config"], EngineConfig), self.channel)
        self._has_ended = threading.Event()
        self.start()

    def run(self):
        if self.worker:
            self.worker.serve()
        else:
            list(self.channel.messages(object))

    def kill(self):
        if not self._has_ended.is_set():
            self._has_ended.set()
            self.channel.close()
            self.join()
            if self.worker:
                self.worker.backend.close()

    def wait(self):
        self._has_ended.wait()
        return 0


class ThreadedServer(sidecar.Client):
    def __init__(self, model_path, **arguments):
        config, options = parse_arguments({"model_path": model_path, "port": 0} | arguments)
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            with mock.patch("sidecar.workers.link.start_module", WorkerThread):
                link = stack.enter_context(closing(WorkerLink(config, scratch)))
            self.service = Service(config, options, link, Path(scratch))
            self._backend = link._process.worker.backend
            listener = stack.enter_context(bind(options))
            listener.listen(1024)
            self.app = make_app(self.service)
            server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, ws="none"))
            threading.Thread(target=server.run, args=[[listener.dup()]], daemon=True).start()
            stack.callback(setattr, server, "should_exit", True)
            super().__init__(
                f"http://127.0.0.1:{listener.getsockname()[1]}", api_key=options.api_key
            )
            self._end = stack.pop_all().close

    def shutdown(self):
        super().shutdown()
        self._end()
