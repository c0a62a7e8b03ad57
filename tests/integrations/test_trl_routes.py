"""vLLM's routes, as TRL's own clients call them."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.server.threaded import ThreadedServer
from tests.tiny import SMALL, state_of

PROMPT, TOO_MANY = [*range(5, 25)], {"logprobs": 9999}


@pytest.fixture(scope="module")
def server(tinies):
    with ThreadedServer(tinies("llama").path, **SMALL) as started:
        yield started


def generate(server, **params):
    body = {"token_ids": PROMPT, "sampling_params": {"ignore_eos": True, "seed": 1} | params}
    return httpx.post(f"{server.url}/inference/v1/generate", json=body, timeout=60).json()[
        "choices"
    ]


@pytest.mark.parametrize(
    ("truncation", "is_complete"),
    [
        ({}, True),
        ({"top_k": 3}, True),
        ({"top_k": 40, "top_p": 0.8}, True),
        ({"top_k": 200}, False),
    ],
)
def test_all_logprobs_are_over_the_kept_set(server, tiny, truncation, is_complete):
    lengths = []
    for choice in generate(server, n=2, temperature=3.0, logprobs=4, **truncation):
        rows = tiny.output_logprobs({"prompt_ids": PROMPT, "output_ids": choice["token_ids"]}, 3.0)
        masks = choice["sampling_mask"] or [None] * 16
        for row, entry, mask in zip(rows, choice["logprobs"]["content"], masks, strict=True):
            top = row.topk(truncation.get("top_k", len(row)))
            shares = top.values.softmax(0)
            kept = top.indices[shares.cumsum(0) - shares < truncation.get("top_p", 2)].tolist()
            assert mask == (sorted(kept) if truncation else None)
            listed = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
            assert listed[entry["token_id"]] == entry["logprob"]
            assert listed.keys() in ({*kept[:4], entry["token_id"]}, {entry["token_id"]})
            expected = row[[*listed]] - row[kept].logsumexp(0)
            assert (torch.tensor([*listed.values()]) - expected).abs().max() < 1e-4
            lengths.append(len(listed))
    assert len(lengths) == 32 and (min(lengths) > 1) == is_complete


def test_trls_client_reads_the_server_and_pauses_it(server):
    module = pytest.importorskip("trl.generation.async_vllm_client")
    client = module.AsyncVLLMClient(server.url)
    assert (client.get_dtype(), client.get_world_size()) == ("torch.float32", 1)
    assert client.get_server_info()["lora_config"] is None
    assert "vllm_config" not in httpx.get(f"{server.url}/server_info").json()
    with pytest.raises(Exception, match="400.*use_sidecar"):
        client.init_weight_transfer_engine({})
    client.pause()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(generate, server)
        while not (state_of(server)["num_waiting_reqs"] or waiting.done()):
            pass
        text = httpx.get(f"{server.url}/metrics").text
        client.resume()
    assert re.findall(r"^vllm:num_requests_waiting\{.*\} (\S+)", text, re.M) == ["1.0"]
    assert f'kv_cache_size_tokens="{state_of(server)["max_total_num_tokens"]}"' in text
    assert waiting.result()[0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/inference/v1/generate", {}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": []}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": [10**6]}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": [1], "features": {"a": 1}}, "features"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"topk": 1}}, "topk"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"top_p": 2}}, "top_p"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": TOO_MANY}, ".logprobs"),
        ("/v1/completions", {"prompt": [1], "prompt_logprobs": 9999}, "field prompt_logprobs"),
        ("/v1/completions", {"prompt": [1], "prompt_logprobs": 1, "stream": True}, "stream"),
        ("/v1/completions", {"prompt": [1], "prompt_logprobs": 1, "temperature": -1}, "temperat"),
        ("/pause?mode=wait", {}, "mode"),
        ("/v1/load_lora_adapter", {"lora_name": "a"}, "lora_path"),
        ("/v1/unload_lora_adapter", {"lora_name": 1}, "lora_name"),
    ],
)  # fmt: skip
def test_bad_input_is_refused_by_name(server, path, body, field):
    response = httpx.post(server.url + path, json=body)
    assert response.status_code == 400 and field in response.json()["message"]
