"""The ZMQ socket between rank 0 and the other ranks, and how those join it with a shared key."""

import hmac
import select
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from sidecar.distributed.addresses import ip_of
from sidecar.errors import ConfigError, EngineStateError
from sidecar.notices import warn
from sidecar.version import __version__

HEARTBEAT = b""

_POLL_S = 0.2
_LINGER_MS = 1000
_STUCK_S = 2
_NEVER_MS = 2**29  # with ZMQ's own -1, a hang-up drops the messages that are still unread
_POLLIN, _MORE, _NOBLOCK = map(int, (zmq.POLLIN, zmq.SNDMORE, zmq.NOBLOCK))  # enums are slow


class Rendezvous(NamedTuple):
    """Where rank 0 listens, and what lets a rank in."""

    host: str
    port: int
    key: str
    is_encrypted: bool  # by CURVE; on one machine nobody can listen in, and a password is enough

    def keypair(self, role: str) -> tuple[bytes, bytes]:
        secret = z85.encode(hmac.digest(self.key.encode(), role.encode(), "sha256"))
        return zmq.curve_public(secret), secret


class RankSocket:
    """One rank's end. Any thread may send, and never waits, while one thread receives.

    ZMQ allows one thread on a socket at a time, so the receiver waits on its file descriptor. A
    send can swallow that descriptor's signal, and then rings a bell instead.
    """

    def __init__(self, rank: int, size: int, rendezvous: Rendezvous) -> None:
        self.rank, self.size, self.rendezvous = rank, size, rendezvous
        self.peers = [0] if rank else [*range(1, size)]
        self._received: list[tuple[int, bytes | None]] = []
        self._lock, self._context = threading.RLock(), zmq.Context()
        self._context.linger = 0
        self._poller = select.poll()
        self._readers: dict[int, tuple[zmq.Socket, Callable[[], object]]] = {}
        self._socket = self._context.socket(zmq.DEALER if rank else zmq.ROUTER)
        self._socket.hwm = 0
        bell, self._ringer = self._context.socket(zmq.PULL), self._context.socket(zmq.PUSH)
        bell.hwm = 0
        bell.bind("inproc://bell")
        self._ringer.connect("inproc://bell")
        self._watch(bell, bell.recv)
        self._watch(self._socket, self._take)
        admitted = zmq.EVENT_HANDSHAKE_SUCCEEDED if rank else 0
        self._events = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | admitted)
        self._watch(self._events, self._take_event)

    def send(self, data: bytes, peers: Iterable[int]) -> None:
        """A peer that is gone is left for `receive` to report."""
        with self._lock:
            if self._context.closed:
                return
            for peer in peers:
                self._send_to(peer, data)
            if self._received or self._socket.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
                self._ringer.send(b"")

    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        """Each message with its sender. After a peer's last comes None."""
        self._wait(0 if self._received else timeout)
        with self._lock:
            received, self._received = self._received, []
        return received

    def hang_up(self, last_words: bytes) -> None:
        """Send to all and close. It gives up on a lock that stays taken, as by a finalizer."""
        if self._lock.acquire(timeout=_STUCK_S):
            try:
                self.send(last_words, self.peers)
                self.close()
            finally:
                self._lock.release()

    def close(self) -> None:
        """It waits briefly for what has been sent to leave."""
        with self._lock:
            if not self._context.closed:
                self._socket.disable_monitor()
                self._context.destroy()

    def _send_to(self, peer: int, data: bytes) -> None:
        raise NotImplementedError

    def _take(self) -> None:
        raise NotImplementedError

    def _take_event(self) -> None:
        raise NotImplementedError

    def _lose(self, peer: int) -> None:
        self._drain(self._socket, self._take)  # its last message may say why
        self._received.append((peer, None))

    def _watch(self, socket: zmq.Socket, reader: Callable[[], object]) -> None:
        self._poller.register(socket, select.POLLIN)
        self._readers[socket.fileno()] = socket, reader
        self._drain(socket, reader)  # a descriptor signals only once its socket was found empty

    def _wait(self, timeout: float) -> None:
        for descriptor, _ in self._poller.poll(timeout * 1000):
            with self._lock:
                if not self._context.closed:
                    socket, reader = self._readers[descriptor]
                    self._drain(socket, reader)
                    if socket is not self._socket:  # as when the bell has rung
                        self._drain(self._socket, self._take)

    def _drain(self, socket: zmq.Socket, reader: Callable[[], object]) -> None:
        while socket.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
            reader()

    def _endpoint(self) -> str:
        self.host = ip_of(self.rendezvous.host)
        self._socket.ipv6 = is_ipv6 = ":" in self.host
        return f"tcp://{f'[{self.host}]' if is_ipv6 else self.host}:{self.rendezvous.port}"


class LeaderSocket(RankSocket):
    """Rank 0's end. It listens at once, and `rendezvous` then has the port that it got."""

    def __init__(self, size: int, rendezvous: Rendezvous) -> None:
        self._routes: dict[int, bytes] = {}  # ZMQ's name for each peer
        self._ranks: dict[bytes, int] = {}
        self._has_hung_up = False
        super().__init__(0, size, rendezvous)
        self._socket.linger = _LINGER_MS
        self._logins = self._context.socket(zmq.ROUTER)
        self._logins.bind("inproc://zeromq.zap.01")  # where ZMQ asks whom to let in
        self._watch(self._logins, self._check_login)
        self._socket.router_mandatory, self._credential = True, rendezvous.keypair("follower")[0]
        if rendezvous.is_encrypted:
            self._socket.curve_secretkey = rendezvous.keypair("leader")[1]
            self._socket.curve_server, self._credential = True, z85.decode(self._credential)
        else:
            self._socket.plain_server = True
        try:
            self._socket.bind(self._endpoint())
        except (OSError, UnicodeError, zmq.ZMQError) as problem:
            self.close()
            raise ConfigError(
                f"cannot listen on {rendezvous.host!r}, port {rendezvous.port}: {problem}"
            ) from None
        port = self._socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self.rendezvous = rendezvous._replace(port=int(port))

    def accept(self, timeout: float, check: Callable[[], None] = lambda: None) -> None:
        """Wait for all other ranks. `check` may raise to end the wait."""
        deadline, has_warned = time.monotonic() + timeout, False
        while missing := [peer for peer in self.peers if peer not in self._routes]:
            check()
            if time.monotonic() > deadline:
                raise EngineStateError(f"ranks {missing} did not join within {timeout:g} s")
            self._wait(_POLL_S)
            if self._has_hung_up and not has_warned:
                warn("a connection was turned away, as it did not prove the key, or it was lost")
                has_warned = True

    def _send_to(self, peer: int, data: bytes) -> None:
        try:
            self._socket.send(self._routes[peer], _MORE)
        except zmq.ZMQError:
            return self._lose(peer)
        self._socket.send(data)

    def _take(self) -> None:
        route, data = self._socket.recv(), self._socket.recv()
        if route in self._ranks:
            self._received.append((self._ranks[route], data))
        elif len(self._routes) < len(self.peers):
            rank, host, *theirs = msgspec.msgpack.decode(data)
            if theirs != [self.size, __version__] or rank in self._routes:
                raise ConfigError(
                    f"rank {rank} joined twice, or its tp_size and version are {theirs}, and rank "
                    f"0's are {[self.size, __version__]}"
                )
            self._routes[rank], self._ranks[route] = route, rank
            if rank == self.size - 1:  # the farthest: a near one may have come over loopback
                self.host = host

    def _take_event(self) -> None:
        self._events.recv_multipart()
        self._has_hung_up = True
        self.send(HEARTBEAT, [*self._routes])  # ZMQ does not say who it was, but this will

    def _check_login(self) -> None:
        request = self._logins.recv_multipart()
        status = b"200" if hmac.compare_digest(request[-1], self._credential) else b"400"
        self._logins.send_multipart([*request[:4], status, b"", b"", b""])


class FollowerSocket(RankSocket):
    """Another rank's end. It waits until rank 0 listens and has let it in."""

    def __init__(self, rank: int, size: int, rendezvous: Rendezvous, timeout: float) -> None:
        super().__init__(rank, size, rendezvous)
        socket, (public, secret) = self._socket, rendezvous.keypair("follower")
        self._is_connected = False
        if rendezvous.is_encrypted:
            socket.curve_serverkey = rendezvous.keypair("leader")[0]
            socket.curve_publickey, socket.curve_secretkey = public, secret
        else:
            socket.plain_username, socket.plain_password = b"follower", public
            socket.reconnect_ivl = _NEVER_MS  # once rank 0 has gone, anyone may have its port
        try:
            self._join(timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Rank 0 hangs up once it has read why. ZMQ's linger would go on after that."""
        with self._lock:
            if self._is_connected and not self._context.closed:
                self._events.poll(_LINGER_MS)
            super().close()

    def _join(self, timeout: float) -> None:
        where = f"rank 0 at {self.rendezvous[:2]}"
        deadline, endpoint = time.monotonic() + timeout, None
        while not self._is_connected:
            if self._received:
                raise ConfigError(
                    f"{where} did not let rank {self.rank} in; all machines need the same "
                    "SIDECAR_DIST_KEY"
                )
            if time.monotonic() > deadline:
                cause = "answer" if endpoint else "resolve"
                raise EngineStateError(f"{where} did not {cause} within {timeout:g} s")
            with suppress(OSError, UnicodeError):  # its name may not be known yet
                if not endpoint:
                    self._socket.connect(endpoint := self._endpoint())
            self._wait(_POLL_S)
        self.send(msgspec.msgpack.encode([self.rank, self.host, self.size, __version__]), [0])

    def _send_to(self, peer: int, data: bytes) -> None:
        with suppress(zmq.Again):  # a refused handshake leaves no queue, and is a hang-up too
            self._socket.send(data, _NOBLOCK)

    def _take(self) -> None:
        self._received.append((0, self._socket.recv()))

    def _take_event(self) -> None:
        self._is_connected = recv_monitor_message(self._events)["event"] != zmq.EVENT_DISCONNECTED
        if not self._is_connected:
            self._lose(0)
