"""Weights that never leave the GPU, from this process to a server's."""

import copy
import gc

import msgspec
import peft
import pytest
import torch

import sidecar
from sidecar.weights.transfer import cuda_ipc
from tests.server.calls import call, refusal
from tests.server.senders import as_text, verls_list
from tests.tiny import Tiny, with_adapter

pytestmark = pytest.mark.gpu

PATH = "/update_weights_from_tensor"


def allocated():
    gc.collect()
    torch.cuda.ipc_collect()
    return torch.cuda.memory_allocated()


def on_gpu(tiny):
    return {name: tensor.cuda() for name, tensor in tiny.model.state_dict().items()}


def test_updates_arrive_and_the_sender_gets_its_memory_back(serve, tiny):
    server = serve(tiny, device="cuda", weights_transport="cuda_ipc")
    first, second, before = tiny.trained(1), tiny.trained(2), allocated()

    server.update_weights_from_tensor(
        {k: t.T.contiguous().T if t.ndim == 2 else t for k, t in on_gpu(first).items()}
    )
    first.assert_served_by(server)
    assert allocated() == before

    body = {"serialized_named_tensors": [as_text(verls_list(on_gpu(second).items()))]}
    assert call(server, PATH, body).json()["success"]
    second.assert_served_by(server)
    assert allocated() == before

    for stray in (torch.zeros(3), torch.zeros(3, device="cuda")):
        with pytest.raises(sidecar.WeightUpdateError, match="stray.*unchanged"):
            server.update_weights_from_tensor(on_gpu(first) | {"stray": stray})
    del stray
    assert allocated() == before

    for change, cause in [
        (lambda _: {"storage_bytes": 2**36, "shape": [2**34]}, "past the memory"),
        (lambda handle: {"memory": handle.memory[:2] + bytes(64)}, "cannot be shared"),
        (lambda _: {"device": "another"}, "cannot see"),
    ]:
        good, (name, handle) = cuda_ipc.share_all(
            (name, torch.ones(64, device="cuda")) for name in "ab"
        )
        handles = [good, (name, msgspec.structs.replace(handle, **change(handle)))]
        assert cause in refusal(
            call(server, PATH, {"cuda_ipc_tensors": msgspec.to_builtins(handles)}), 400
        )
        second.assert_served_by(server)
        assert allocated() == before

    adapted = with_adapter(tiny.model, peft.LoraConfig(r=4, target_modules=["q_proj"]))
    policy = copy.deepcopy(adapted).cuda()
    with server.handover(policy):
        assert "weights" in server.get_server_info()["internal_states"][0]["released_tags"]
    assert server.verify_weights(policy) == []
    Tiny(adapted, None).assert_served_by(server)


def test_a_client_falls_back_to_safetensors(serve_on_threads, tiny):
    """A process cannot open its own handles, as one in another container cannot."""
    server = serve_on_threads(tiny, device="cuda", weights_transport="auto")
    trained = tiny.trained()
    with pytest.warns(UserWarning, match="as safetensors from now on"):
        server.update_weights_from_tensor(on_gpu(trained))
    trained.assert_served_by(server)
