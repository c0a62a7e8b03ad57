"""Our own sender for an update group."""

import os

import pytest
import torch
import torch.distributed as dist

import sidecar
from sidecar.client.broadcaster import Broadcaster
from sidecar.weights.transfer.update_group import announce_sender, require_same_cumem
from tests.ranks import on_ranks
from tests.tiny import SMALL


def check_broadcasts(engine, tiny, sender, device):
    trained = tiny.trained()
    with torch.no_grad():
        for parameter in trained.model.parameters():
            parameter.copy_(parameter.bfloat16().half())  # so that each dtype holds it
    dtypes = [torch.float32, torch.float16, torch.float64]
    tensors = {
        name: tensor.t().contiguous().t().to(device, dtypes[index % 3])
        for index, (name, tensor) in enumerate(trained.model.state_dict().items())
    }
    with pytest.raises(sidecar.WeightUpdateError, match="stray.*unchanged"):
        sender.send(tensors | {"stray": torch.ones(3)})
    with pytest.raises(sidecar.WeightUpdateError, match="send unquantized floats"):
        sender.send({"lm_head.weight": torch.ones(3, dtype=torch.int8)})
    assert sender.send(iter(tensors.items()), weight_version="7")[0]
    trained.assert_served_by(engine)
    assert engine.get_server_info()["weight_version"] == "7"


def test_mixed_dtypes_reach_every_replica(serve_on_threads, tiny):
    """With four ranks, gloo has one of the engines pass each message on."""
    servers = [serve_on_threads(tiny) for _ in range(3)]
    with sidecar.Router([each.url for each in servers]) as router:
        with Broadcaster(router, backend="gloo", timeout=30) as sender:
            check_broadcasts(router, tiny, sender, "cpu")
        with pytest.raises(sidecar.WeightUpdateError, match="closed"):
            sender.send({})
    assert {each.get_server_info()["weight_version"] for each in servers} == {"7"}


def test_a_refusal_before_the_broadcast_closes_the_group_at_both_ends(cpu_engine, tiny):
    with Broadcaster(cpu_engine, backend="gloo", timeout=30) as sender:
        large = torch.zeros(2**20)
        with pytest.raises(sidecar.WeightUpdateError, match="(?s)past the model's.*is closed"):
            sender.send([("lm_head.weight", large)] * 2**10)
        with Broadcaster(cpu_engine, backend="gloo", timeout=30) as second:
            check_broadcasts(cpu_engine, tiny, second, "cpu")


def test_ends_that_differ_in_cumem_are_refused_by_name(monkeypatch):
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    announce_sender(store := dist.HashStore())
    require_same_cumem(store)
    monkeypatch.delenv("NCCL_CUMEM_ENABLE")
    with pytest.raises(sidecar.WeightUpdateError, match="NCCL_CUMEM_ENABLE=0, and the engine 1"):
        require_same_cumem(store)


def broadcast_over_nccl(rank, tiny):
    # NCCL refuses two ranks on one GPU of one host, so the two talk as hosts, over loopback.
    os.environ |= {"NCCL_HOSTID": "engine", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with sidecar.Runtime(
        tiny.path, **SMALL | {"device": "cuda"}, disable_cuda_graph=True
    ) as engine:
        os.environ |= {"NCCL_HOSTID": "trainer", "NCCL_CUMEM_ENABLE": "0"}
        with pytest.raises(sidecar.WeightUpdateError, match="NCCL_CUMEM_ENABLE"):
            Broadcaster(engine, timeout=60)
        del os.environ["NCCL_CUMEM_ENABLE"]
        with Broadcaster(engine, timeout=60) as sender:
            check_broadcasts(engine, tiny, sender, "cuda")


@pytest.mark.gpu
def test_a_broadcast_over_nccl(tiny, tmp_path):
    on_ranks(broadcast_over_nccl, tmp_path, tiny, world_size=1)
