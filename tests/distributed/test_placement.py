"""Which GPU a child process gets, and which address a rank gives to other machines."""

import ipaddress
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

import sidecar
from sidecar.client import runtime
from sidecar.config import EngineConfig
from sidecar.distributed.addresses import host_to_bind
from sidecar.distributed.group import Group
from sidecar.tensor_parallel.lockstep import joining


@pytest.mark.parametrize(
    ("arguments", "gpu"),
    [({}, 3), ({"device": "cuda"}, 3), ({"base_gpu_id": 0}, 0), ({"device": "cuda:1"}, None)],
)
def test_a_runtime_starts_on_the_current_gpu(monkeypatch, arguments, gpu):
    def start_module(name, orders, pass_fds):
        raise LookupError(orders["arguments"]["base_gpu_id"])

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(runtime, "start_module", start_module)
    with pytest.raises(LookupError, match=f"^{gpu}$"):
        sidecar.Runtime("model", **arguments)


@pytest.fixture
def names(monkeypatch):
    """What each name resolves to. Each thread is a machine of its own, with the thread's name."""
    names, resolve = {}, socket.getaddrinfo

    def look_up(host, *arguments, **options):
        host = names.get((threading.current_thread().name, host), host)
        return resolve(host, *arguments, **options | {"flags": socket.AI_NUMERICHOST})

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "gethostname", lambda: threading.current_thread().name)
    return names


def join_two_machines(monkeypatch):
    """Each rank's address, and the sum of their ranks through a collective."""
    notes, barrier = {}, threading.Barrier(2, timeout=30)

    def gather(group, device, value):
        notes[group.rank()] = value
        barrier.wait()
        both = [notes[0], notes[1]]
        barrier.wait()
        return both

    def run(rank):
        threading.current_thread().name = f"node{rank}"
        config = EngineConfig(model_path="m", tp_size=2, dist_timeout=30)
        callers = SimpleNamespace(size=lambda: 2, rank=lambda: rank)
        links = joining.join(callers, config, torch.device("cpu"))
        group = Group(links, torch.device("cpu"))
        total = group.sum(torch.tensor([rank + 1])).item()
        barrier.wait()
        group.close()
        return links.host, total

    monkeypatch.setattr(joining, "_gather", gather)
    monkeypatch.setenv("MASTER_ADDR", "node0")
    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(run, rank) for rank in range(2)]


def test_a_machine_whose_name_means_loopback_gives_its_real_address(monkeypatch, names):
    interfaces = [each for own in psutil.net_if_addrs().values() for each in own]
    addresses = [each.address for each in interfaces if each.family == socket.AF_INET]
    real = next((each for each in addresses if not ipaddress.ip_address(each).is_loopback), None)
    if real is None:
        pytest.skip("this machine has only loopback")
    names |= {("node0", "node0"): "127.0.1.1", ("node1", "node0"): real}
    assert [each.result() for each in join_two_machines(monkeypatch)] == [(real, 3)] * 2


def test_ranks_that_know_only_loopback_all_say_so(monkeypatch, names):
    names |= {("node0", "node0"): "127.0.1.1", ("node1", "node1"): "127.0.1.1"}
    for each in join_two_machines(monkeypatch):
        with pytest.raises(sidecar.ConfigError, match="set MASTER_ADDR"):
            each.result()


def test_only_a_name_that_others_resolve_differently_opens_all_interfaces(names):
    names |= {("MainThread", "node0"): "127.0.1.1", ("MainThread", "localhost"): "127.0.0.1"}
    given = ["node0", "localhost", "127.0.0.1", "unknown"]
    assert [*map(host_to_bind, given)] == ["0.0.0.0", *given[1:]]
