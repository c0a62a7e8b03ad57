"""One rank's process. Python warns if it runs a module that `sidecar` has imported already."""

import json
import os
import sys
from contextlib import suppress

import torch

from sidecar.distributed.children import exit_with
from sidecar.distributed.links import SHUT_DOWN, Links
from sidecar.distributed.sockets import connect
from sidecar.errors import SidecarError
from sidecar.tensor_parallel.follower import Follower


def main() -> None:
    orders = json.load(sys.stdin)
    exit_with(orders["parent"])
    torch.set_num_threads(orders["threads"])
    place = (orders["rank"], orders["size"])

    def leave(cause: str | None) -> None:
        if cause != SHUT_DOWN:
            print(f"sidecar's rank {place[0]} ends: {cause}", file=sys.stderr, flush=True)
        os._exit(cause != SHUT_DOWN)  # its main thread may be stuck in a collective

    try:
        wire = connect(tuple(orders["address"]), orders["key"], *place, orders["timeout"])
    except SidecarError as problem:
        return leave(str(problem))
    links = Links(*place, [wire], orders["timeout"])
    links.when_failed(lambda: leave(links.failure))
    with suppress(Exception):
        Follower(links, orders["device"]).serve()
    leave(links.failure)


if __name__ == "__main__":
    main()
