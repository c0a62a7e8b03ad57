"""Which of this machine's addresses the ranks on other machines can reach.

A machine's own name is no guide: many resolve it to loopback.
"""

import hashlib
import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil


def ip_of(host: str) -> str:
    return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])


def address_toward(host: str) -> str:
    """This machine's address on the interface that leads to `host`. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def outward_address(hosts: Iterable[str]) -> str | None:
    """The address toward the first of `hosts` that is known, and not reached over loopback."""
    for host in filter(None, hosts):
        with suppress(OSError, UnicodeError):
            if not ipaddress.ip_address(address := address_toward(host)).is_loopback:
                return address
    return None


def host_to_bind(host: str) -> str:
    """The address to listen at, for peers that know this machine as `host`.

    If that is a name which means loopback only here, they may come by any interface.
    """
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    with suppress(OSError, UnicodeError):  # listening will name the cause
        address = ipaddress.ip_address(address_toward(host))
        if address.is_loopback and host != "localhost":
            return "0.0.0.0" if address.version == 4 else "::"
    return host


def machine_id() -> str:
    """Equal for processes that share a loopback interface. Containers may share a name."""
    addresses = sorted(each.address for own in psutil.net_if_addrs().values() for each in own)
    return hashlib.sha256(repr([socket.gethostname(), addresses]).encode()).hexdigest()
