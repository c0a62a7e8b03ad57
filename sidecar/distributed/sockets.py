"""How the ranks find each other. Both ends of a socket prove that they know the key."""

import socket
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any

import msgspec

from sidecar.errors import ConfigError, EngineStateError
from sidecar.notices import warn
from sidecar.version import __version__

Address = tuple[str, int]

_GREETING_S = 5  # so long may a stranger hold up the others
_POLL_S = 0.2


class Wire:
    """Whole messages over a socket."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._reader = connected, connected.makefile("rb")

    def send_bytes(self, data: bytes) -> None:
        self.socket.sendall(len(data).to_bytes(8) + data)

    def recv_bytes(self, most: int | None = None) -> bytes:
        size = int.from_bytes(self._read(8))
        if most is not None and size > most:
            raise AuthenticationError("the greeting is too long")
        return self._read(size)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("its connection closed")
        return data


def listen(address: Address) -> socket.socket:
    try:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as problem:
        raise ConfigError(
            f"cannot listen on {address[0]!r}, port {address[1]}: {problem}"
        ) from None


def accept_ranks(
    listener: socket.socket, key: str, size: int, timeout: float, check: Callable[[], None]
) -> list[Wire]:
    """A wire for each rank from 1 on. `check` may raise to end the wait."""
    wires: dict[int, Wire] = {}
    deadline, has_warned = time.monotonic() + timeout, False
    listener.settimeout(_POLL_S)
    try:
        while missing := sorted({*range(1, size)} - wires.keys()):
            check()
            if time.monotonic() > deadline:
                raise EngineStateError(f"ranks {missing} did not join within {timeout:g} s")
            try:
                wire = Wire(listener.accept()[0])
            except TimeoutError:
                continue
            try:
                wire.socket.settimeout(_GREETING_S)
                _prove(wire, key, deliver_challenge, answer_challenge)
                rank, *theirs = msgspec.msgpack.decode(wire.recv_bytes())
            except (AuthenticationError, OSError) as problem:
                wire.close()
                if not has_warned:
                    warn(f"a connection was turned away, as it did not prove the key: {problem}")
                has_warned = True
                continue
            if theirs != [size, __version__] or rank not in missing:
                wire.close()
                raise ConfigError(
                    f"rank {rank} joined twice, or its tp_size and version are {theirs}, and rank "
                    f"0's are {[size, __version__]}"
                )
            wires[rank] = wire
    except BaseException:
        for each in wires.values():
            each.close()
        raise
    return [wires[rank] for rank in range(1, size)]


def connect(address: Address, key: str, rank: int, size: int, timeout: float) -> Wire:
    """Rank 0 may not be listening yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            wire = Wire(socket.create_connection(address, timeout))
            break
        except OSError as problem:
            if time.monotonic() > deadline:
                raise EngineStateError(
                    f"rank 0 did not answer at {address} within {timeout:g} s: {problem}"
                ) from None
            time.sleep(_POLL_S)
    try:
        _prove(wire, key, answer_challenge, deliver_challenge)
        wire.send_bytes(msgspec.msgpack.encode([rank, size, __version__]))
    except (AuthenticationError, OSError) as problem:
        wire.close()
        raise ConfigError(
            f"rank 0 at {address} did not let rank {rank} in; all machines need the same "
            f"SIDECAR_DIST_KEY ({problem})"
        ) from None
    return wire


def _prove(wire: Wire, key: str, *steps: Callable[[Any, bytes], None]) -> None:
    try:
        for step in steps:
            step(wire, key.encode())
    except AssertionError as problem:  # how Python 3.11 meets a malformed challenge
        raise AuthenticationError("the greeting is malformed") from problem
