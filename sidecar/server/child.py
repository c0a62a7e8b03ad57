"""The server process of a `Runtime`. It tells its parent its URL, or why it could not start."""

import json
import sys
from contextlib import ExitStack

import msgspec

from sidecar.errors import ErrorInfo, SidecarError
from sidecar.notices import collecting_warnings
from sidecar.protocol.wire import STARTED, Outcome
from sidecar.server.options import parse_arguments
from sidecar.server.run import serve


def main() -> None:
    orders = json.load(sys.stdin)
    outcome, starting = Outcome(STARTED), ExitStack()
    starting.enter_context(collecting_warnings(outcome.warnings))

    def tell(url: str | None) -> None:
        starting.close()  # nobody would read later warnings, so they go to stderr
        outcome.result = url
        with open(orders["reply_fd"], "wb") as pipe:
            pipe.write(msgspec.json.encode(outcome) + b"\n")

    try:
        serve(*parse_arguments(orders["arguments"]), on_ready=tell)
    except SidecarError as problem:
        outcome.error = ErrorInfo.of(problem)
        tell(None)
        sys.exit(1)


if __name__ == "__main__":
    main()
