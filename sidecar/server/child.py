"""The server process of a `Runtime`. It tells its parent its URL, or why it could not start."""

import json
import sys
from typing import Any

from sidecar.errors import SidecarError
from sidecar.notices import collecting_warnings
from sidecar.server.options import parse_arguments
from sidecar.server.run import serve


def main() -> None:
    orders = json.load(sys.stdin)
    warnings: list[str] = []

    def tell(**outcome: Any) -> None:
        with open(orders["reply_fd"], "w") as pipe:
            print(json.dumps(outcome | {"warnings": warnings}), file=pipe)

    try:
        with collecting_warnings(warnings):
            serve(*parse_arguments(orders["arguments"]), on_ready=lambda url: tell(url=url))
    except SidecarError as problem:
        tell(error=[type(problem).__name__, str(problem)])
        sys.exit(1)


if __name__ == "__main__":
    main()
