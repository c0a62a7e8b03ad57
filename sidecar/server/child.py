"""The server process of a `Runtime`. It tells its parent its URL, or why it could not start."""

import json
import sys
from contextlib import ExitStack
from typing import Any

from sidecar.errors import SidecarError, describe_error
from sidecar.notices import collecting_warnings
from sidecar.server.options import parse_arguments
from sidecar.server.run import serve


def main() -> None:
    orders = json.load(sys.stdin)
    warnings: list[str] = []
    starting = ExitStack()
    starting.enter_context(collecting_warnings(warnings))

    def tell(**outcome: Any) -> None:
        starting.close()  # nobody would read later warnings, so they go to stderr
        with open(orders["reply_fd"], "w") as pipe:
            print(json.dumps(outcome | {"warnings": warnings}), file=pipe)

    try:
        serve(*parse_arguments(orders["arguments"]), on_ready=lambda url: tell(url=url))
    except SidecarError as problem:
        tell(error=describe_error(problem))
        sys.exit(1)


if __name__ == "__main__":
    main()
