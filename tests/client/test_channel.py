"""A client's blocking calls run on a loop of its own, whatever the caller is doing."""

import asyncio
import gc
import os
import socket
import threading
import weakref

import pytest
import torch

import sidecar
from tests.tiny import GREEDY


def test_a_blocking_call_works_within_a_running_loop(serve_on_threads, tiny):
    async def as_in_a_notebook():
        return serve_on_threads(tiny).generate("a", GREEDY, return_logprob=True)

    tiny.assert_greedy(asyncio.run(as_in_a_notebook()))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_client_works_in_a_forked_child_and_its_parent_goes_on(serve_on_threads, tiny):
    client = serve_on_threads(tiny)
    expected = client.generate("a", GREEDY)["output_ids"]
    if (child := os.fork()) == 0:
        try:
            os._exit(client.generate("a", GREEDY)["output_ids"] != expected)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert client.generate("a", GREEDY)["output_ids"] == expected


def test_an_upload_that_nobody_reads_times_out():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        client = sidecar.Client(f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.3)
        with pytest.raises(sidecar.EngineStateError, match="timed out"):
            client.update_weights_from_tensor({"weight": torch.zeros(2**23)})


def test_a_slow_iterator_of_tensors_is_not_the_servers_silence(serve_on_threads, tiny):
    def slowly():
        threading.Event().wait(3)
        yield from tiny.model.named_parameters()

    assert sidecar.Client(serve_on_threads(tiny).url, timeout=2).update_weights_from_tensor(
        slowly()
    )


def test_a_dropped_client_leaves_no_thread():
    before = set(threading.enumerate())
    client = sidecar.Client("http://127.0.0.1:1")
    (thread,) = set(threading.enumerate()) - before
    del client
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_refused_update_holds_none_of_its_tensors(serve_on_threads, tiny):
    client, tensors = serve_on_threads(tiny), {"stray": torch.zeros(3)}
    stray = weakref.ref(tensors["stray"])
    with pytest.raises(sidecar.WeightUpdateError, match="stray"):
        client.update_weights_from_tensor(tensors)
    del tensors
    gc.collect()
    assert stray() is None
