"""A server whose worker and HTTP loop are threads of the test, with real sockets between them.

It starts in a fraction of a second, and a test can reach into it.
"""

import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import msgspec

import sidecar
from sidecar.config import EngineConfig
from sidecar.server.draining import DrainingServer
from sidecar.server.options import parse_arguments
from sidecar.server.run import bind
from sidecar.server.service import Service
from sidecar.server.worker.link import WorkerLink
from sidecar.server.worker.main import start_worker
from sidecar.server.worker.sockets import Channel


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
    def __init__(self, model_path, weights_transport="safetensors", **arguments):
        """A process cannot open its own CUDA IPC handles, so "auto" would warn on a GPU."""
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            defaults = {
                "model_path": model_path,
                "port": 0,
                "file_storage_path": f"{scratch}/files",
            }
            config, options = parse_arguments(defaults | arguments)
            with mock.patch("sidecar.server.worker.link.start_module", WorkerThread):
                link = stack.enter_context(closing(WorkerLink(config, scratch)))
            self.service = Service(config, options, link, Path(scratch))
            listener = stack.enter_context(bind(options))
            listener.listen(1024)
            self._server = server = DrainingServer(self.service)
            self.app = server.app
            self.thread = threading.Thread(target=server.run, args=[[listener.dup()]], daemon=True)
            self.thread.start()
            stack.callback(self.terminate)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            super().__init__(url, api_key=options.api_key, weights_transport=weights_transport)
            self._end = stack.pop_all().close

    def terminate(self):
        """What SIGTERM does. `thread` ends when the server has drained."""
        self._server.should_exit = True

    def shutdown(self):
        super().shutdown()
        self._end()
