"""Calls as SGLang's users write them, which are not the manual's first choice."""

import asyncio
import json
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import sidecar
from tests.tiny import GREEDY


def test_put_is_taken_where_sglang_takes_it(serve_on_threads, tiny):
    def put(server, path, **body):
        request = Request(server.url + path, json.dumps(body).encode(), method="PUT")
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)

    server = serve_on_threads(tiny, is_embedding=True)
    assert put(server, "/encode", text="a")["embedding"] == server.encode("a")["embedding"]
    server = serve_on_threads(tiny)
    reply = put(server, "/generate", text="a", sampling_params=GREEDY)
    assert reply["output_ids"] == server.generate("a", GREEDY)["output_ids"]


def test_logprob_options_by_position(cpu_engine, tiny):
    tiny.assert_greedy(cpu_engine.generate("abc", GREEDY, None, True))
    meta = asyncio.run(cpu_engine.async_generate("abc", GREEDY, None, True, 1, 3))["meta_info"]
    assert (len(meta["input_token_logprobs"]), len(meta["output_top_logprobs"][0])) == (2, 3)
    for image in ("cat.png", ["cat.png"]):  # SGLang 1.0's fourth argument
        with pytest.raises(sidecar.RequestError, match="return_logprob"):
            cpu_engine.generate(["abc"], GREEDY, None, image)
    with pytest.raises(TypeError, match="multiple values"):
        cpu_engine.generate("abc", GREEDY, None, True, return_logprob=False)
