"""slime's calls to an engine that it is attached to, in its order, over plain HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from transformers import TopPLogitsWarper

from tests.ranks import free_port
from tests.runner.top_p_sets import assert_truncated
from tests.server.calls import call, num_unfinished, wait_for
from tests.server.senders import as_text, slimes_bucket
from tests.tiny import random_prompt

SAMPLING = {
    "temperature": 0.8, "top_p": 0.9, "top_k": -1, "max_new_tokens": 6, "stop": None,
    "stop_token_ids": None, "skip_special_tokens": False, "no_stop_trim": True,
    "spaces_between_special_tokens": False, "custom_params": {"return_top_p_token_ids": True},
}  # fmt: skip


class Slime:
    def __init__(self, server):
        self.server = server

    def ask(self, path, body=None):
        response = call(self.server, path, body)
        assert response.status_code == 200, response.text
        return response

    def sample(self, seed):
        body = {"input_ids": random_prompt(20, seed // 4), "return_logprob": True}
        return self.ask("/generate", body | {"sampling_params": SAMPLING}).json()

    def roll_out(self, policy, version):
        assert self.ask("/get_weight_version").json() == {"weight_version": version}
        with ThreadPoolExecutor(8) as threads:
            for reply in threads.map(self.sample, range(8)):
                assert reply["meta_info"]["weight_version"] == version
                assert_truncated(policy, reply, 0.8, [TopPLogitsWarper(0.9)])

    def abort_the_rest(self):
        self.ask("/pause_generation", {})  # so that the sample is still there to abort
        with ThreadPoolExecutor() as threads:
            unfinished = threads.submit(self.sample, 0)
            wait_for(lambda: num_unfinished(self.server))
            assert self.ask("/abort_request", {"abort_all": True}).content == b""
            assert unfinished.result()["meta_info"]["finish_reason"]["type"] == "abort"
        (load,) = self.ask("/v1/loads?include=core").json()["loads"]
        assert load["num_running_reqs"] + load["num_waiting_reqs"] == 0
        self.ask("/continue_generation", {})

    def step(self, policy, version, send_bucket):
        self.abort_the_rest()
        self.ask("/flush_cache")
        assert self.ask("/release_memory_occupation", {}).json() is None
        self.ask("/health_generate")
        self.ask("/resume_memory_occupation", {"tags": ["weights"]})
        assert self.ask("/pause_generation", {}).json()["status"] == "ok"
        self.ask("/flush_cache")
        tensors = list(policy.model.state_dict().items())
        for bucket in (tensors[:9], tensors[9:]):
            assert send_bucket(bucket, {"flush_cache": False, "weight_version": version})["success"]
            self.ask("/health_generate")
        empty = {"serialized_named_tensors": [as_text(slimes_bucket([]))]}
        self.ask("/update_weights_from_tensor", empty | {"load_format": "flattened_bucket"})
        self.ask("/continue_generation", {})
        self.ask("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
        self.roll_out(policy, version)

    def attach(self):
        self.ask("/health_generate")
        for path in ("/server_info", "/get_server_info"):
            info = self.ask(path).json()
            assert (info["tp_size"], info["enable_memory_saver"]) == (1, True)


def test_weights_by_broadcast_and_from_disk(serve_on_threads, tiny):
    slime, port = Slime(serve_on_threads(tiny, enable_memory_saver=True)), free_port()
    slime.attach()
    slime.roll_out(tiny, "default")
    group = {"group_name": "slime-pp_0"}
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    with ThreadPoolExecutor() as threads:
        joined = threads.submit(
            slime.ask, "/init_weights_update_group", place | group | {"backend": "gloo"}
        )
        store = dist.TCPStore("127.0.0.1", port, 2, is_master=True)
        for prefix in ("slime-pp_0", "slime-pp_0/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        sender = dist.ProcessGroupGloo(store, 0, 2)
        assert joined.result().json()["success"]

        def broadcast(bucket, options):
            names, tensors = zip(*bucket, strict=True)
            body = {
                "names": names,
                "dtypes": ["float32"] * len(names),
                "shapes": [t.shape for t in tensors],
            }
            taken = threads.submit(
                slime.ask, "/update_weights_from_distributed", body | group | options
            )
            for tensor in tensors:
                sender.broadcast([tensor], dist.BroadcastOptions()).wait()
            return taken.result().json()

        for version in (1, 2):
            slime.step(tiny.trained(version), str(version), broadcast)
    assert slime.ask("/destroy_weights_update_group", group).json()["success"]
    refused = call(slime.server, "/destroy_weights_update_group", group)
    assert (refused.status_code, refused.json()["success"]) == (400, False)
    reply = slime.ask(
        "/update_weights_from_disk", {"model_path": str(tiny.path), "weight_version": "9"}
    )
    assert reply.json()["num_paused_requests"] == 0
    slime.roll_out(tiny, "9")


@pytest.mark.gpu
def test_weights_by_cuda_ipc(serve, tiny):
    slime = Slime(serve(tiny, device="cuda", enable_memory_saver=True))
    uuid = str(torch.cuda.get_device_properties(0).uuid)

    def share(bucket, options):
        pickled = slimes_bucket([(name, tensor.cuda()) for name, tensor in bucket], uuid)
        body = {"serialized_named_tensors": [as_text(pickled)], "load_format": "flattened_bucket"}
        return slime.ask("/update_weights_from_tensor", body | options).json()

    slime.attach()
    for version in (1, 2):
        slime.step(tiny.trained(version), str(version), share)
