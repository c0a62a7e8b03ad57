"""Updates that involve other ranks: sharded trainers, and broadcasts in a group of their own."""

import copy
import os

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sidecar
from tests.ranks import free_port, on_ranks
from tests.tiny import Tiny, random_prompt, with_adapted_experts, with_adapter
from tests.weights.senders import trainers_group

SMALL = {"max_total_tokens": 1024, "max_running_requests": 4}


def train(model):
    ids = torch.tensor([random_prompt(20)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(ids, labels=ids).loss.backward()
    with torch.no_grad():
        model(ids)  # leaves FSDP2's root gathered
    optimizer.step()
    return model


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in [each for each in model.modules() if "DecoderLayer" in type(each).__name__]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sync_from_wrapped_trainers(tiny):
    engine = sidecar.Engine(tiny.path, device="cpu", **SMALL)
    dora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], use_dora=True)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
    for model, wrap in [
        (with_adapter(tiny.model, dora), torch.nn.parallel.DistributedDataParallel),
        (tiny.trained().model, sharded),
        (with_adapter(tiny.model, lora), sharded),
    ]:
        expected = Tiny(train(copy.deepcopy(model)), None)
        trainer = torch.compile(train(wrap(model)))
        assert engine.verify_weights(trainer)
        engine.update_weights_from_model(trainer)
        assert engine.verify_weights(trainer) == []
        expected.assert_served_by(engine)
    with pytest.raises(sidecar.WeightUpdateError, match="gather it first"):
        engine.update_weights_from_tensor(trainer.named_parameters())


def sync_adapters_on_experts(tiny):
    engine, model = sidecar.Engine(tiny.path, device="cpu", **SMALL), with_adapted_experts(tiny)
    expected = Tiny(train(copy.deepcopy(model)), None)
    engine.update_weights_from_model(train(sharded(model)))
    expected.assert_served_by(engine)


def sync_all(rank, tiny, mixture):
    sync_from_wrapped_trainers(tiny)
    sync_adapters_on_experts(mixture)


def test_ddp_fsdp2_peft_and_compile_nested(tinies, tmp_path):
    mixture = tinies("qwen3-moe", num_experts=4)  # a shared one may have hooks, which do not pickle
    on_ranks(sync_all, tmp_path, tinies("qwen3-tied"), mixture)


def broadcast_updates(rank, tiny, port, backend):
    device = "cuda" if backend == "nccl" else "cpu"
    # NCCL refuses two ranks on one GPU of one host, so these two talk as hosts, over loopback.
    os.environ |= {
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    first, second = (tiny.trained(seed) for seed in (1, 2))
    plain, packed = (each.model.state_dict() for each in (first, second))
    bad = plain | {"model.norm.weight": torch.zeros(3)}
    head, norm = plain["lm_head.weight"], plain["model.norm.weight"]
    misfits = [head.bfloat16(), norm, head.double(), norm] if backend == "gloo" else []
    if rank == 0:
        dist.barrier()
        group = trainers_group(port, "weights", backend)
        flat = torch.cat([tensor.flatten().view(torch.uint8) for tensor in packed.values()])
        for tensor in [*plain.values(), flat, *bad.values(), *misfits, *plain.values()]:
            dist.broadcast(tensor.to(device), 0, group)
        return

    engine = sidecar.Engine(tiny.path, device=device, **SMALL)
    dist.barrier()
    timeout = 15 if backend == "nccl" else 5
    engine.init_weights_update_group("127.0.0.1", port, 1, 2, "weights", backend, timeout=timeout)

    def receive(tensors, **options):
        shapes = [tensor.shape for tensor in tensors.values()]
        dtypes = ["float32"] * len(tensors)
        return engine.update_weights_from_distributed(
            [*tensors], dtypes, shapes, "weights", **options
        )

    assert receive(plain)[0]
    first.assert_served_by(engine)
    receive(packed, load_format="flattened_bucket")
    with pytest.raises(sidecar.WeightUpdateError, match=r"norm.weight has shape \[3\].*unchanged"):
        receive(bad)
    for cause in ("NaN", "more bytes than it announced for lm_head") if misfits else ():
        with pytest.raises(sidecar.WeightUpdateError, match=f"{cause}.*unchanged"):
            receive({"lm_head.weight": head, "model.norm.weight": norm})
    second.assert_served_by(engine)
    engine.release_memory_occupation(["kv_cache"])
    receive(plain)
    engine.resume_memory_occupation()

    with pytest.raises(sidecar.WeightUpdateError, match="(?s)sent nothing within.*unchanged"):
        receive(packed)
    with pytest.raises(sidecar.WeightUpdateError, match="there is no group"):
        receive(packed)
    assert engine.destroy_weights_update_group("weights")[0]
    first.assert_served_by(engine)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_updates_from_a_broadcast(tiny, tmp_path, backend):
    on_ranks(broadcast_updates, tmp_path, tiny, free_port(), backend)


def test_a_group_that_cannot_form_fails_in_time_and_by_name(cpu_engine, tiny):
    lonely = dist.TCPStore("127.0.0.1", 0, 2, is_master=True, wait_for_workers=False)
    place = ("127.0.0.1", lonely.port)
    for arguments, cause in [
        ((*place, 1, 2, "weights", "gloo"), "could not join the group 'weights'.*within 1 s"),
        ((*place, 2, 2, "weights", "gloo"), "less than world_size"),
        ((*place, 1, 2, "weights", "mpi"), "'gloo'"),
        ((*place, 1, 2, "weights"), "NCCL needs an engine on a GPU"),
    ]:
        with pytest.raises(sidecar.WeightUpdateError, match=cause):
            cpu_engine.init_weights_update_group(*arguments, timeout=1)
    with pytest.raises(sidecar.WeightUpdateError, match="there is no group"):
        cpu_engine.destroy_weights_update_group("weights")
    assert not dist.is_initialized()
    tiny.assert_served_by(cpu_engine)
