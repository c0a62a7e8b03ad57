"""The entry point of a rank's process. Import it nowhere, or Python warns when it runs it."""

import json
import os
import sys
from contextlib import suppress

import torch

from sidecar.distributed.children import exit_with
from sidecar.distributed.links import SHUT_DOWN, Links
from sidecar.distributed.transport import FollowerSocket, Rendezvous
from sidecar.errors import SidecarError
from sidecar.tensor_parallel.follower import Follower


def main() -> None:
    arguments = json.load(sys.stdin)
    exit_with(arguments["parent"])
    torch.set_num_threads(arguments["threads"])
    rank, size, timeout = arguments["rank"], arguments["size"], arguments["timeout"]

    def leave(cause: str | None) -> None:
        if cause != SHUT_DOWN:
            print(f"sidecar's rank {rank} ends: {cause}", file=sys.stderr, flush=True)
        os._exit(cause != SHUT_DOWN)  # its main thread may be stuck in a collective

    try:
        socket = FollowerSocket(rank, size, Rendezvous(*arguments["rendezvous"]), timeout)
    except SidecarError as problem:
        return leave(str(problem))
    links = Links(socket, timeout)
    links.when_failed(lambda: leave(links.failure))
    with suppress(Exception):
        Follower(links, arguments["device"]).serve()
    links.has_failed.wait()  # so that the cause has been sent
    leave(links.failure)


if __name__ == "__main__":
    main()
