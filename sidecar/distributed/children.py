"""Child processes that don't outlive their parent, however it ends."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil

_POLL_S = 0.2


def start_module(
    name: str, arguments: Any, pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run a module. `arguments` go through standard input, as all can read a command line."""
    encoded = json.dumps(arguments).encode()
    child = subprocess.Popen(
        [sys.executable, "-m", name],
        stdin=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        pass_fds=pass_fds,
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(encoded)
    return child


def describe_end(status: int) -> str:
    if status < 0:
        return f"by signal {-status} ({signal.strsignal(-status)})"
    return f"with status {status}"


def exit_with(pid: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """End this process when `pid` ends. It polls: that one's forks would hold a pipe open."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_S)
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, name="sidecar-parent", daemon=True).start()
