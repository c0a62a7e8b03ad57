"""A GRPO rollout in-process and as separate HTTP requests, and weight updates over CUDA IPC.

The weights are random, in bf16. The work is `sidecar bench`'s `grpo`.
"""

import argparse
import asyncio
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import transformers

import sidecar
from sidecar.bench.workloads import Request, parse_workload


def draw_requests(seed: int, longest: int = 2048) -> list[Request]:
    return parse_workload(f"grpo:max_tokens={longest}").draw(151_936, seed)


def in_one_call(engine: Any, requests: list[Request]) -> list[Any]:
    prompts, params, _ = zip(*requests, strict=True)
    return engine.generate(None, params, prompts, return_logprob=True)


def one_by_one(engine: Any, requests: list[Request]) -> list[Any]:
    async def send_all() -> list[Any]:
        calls = (
            engine.async_generate(None, params, ids, return_logprob=True)
            for ids, params, _ in requests
        )
        return await asyncio.gather(*calls)

    return asyncio.run(send_all())


def time_rollouts(name: str, engine: Any, send: Callable[..., list[Any]], runs: int) -> float:
    send(engine, draw_requests(seed=1, longest=16))
    requests, times = draw_requests(seed=0), []
    for _ in range(runs):
        engine.flush_cache()
        started = time.perf_counter()
        replies = send(engine, requests)
        times.append(time.perf_counter() - started)
        lengths = [len(reply["meta_info"]["output_token_logprobs"]) for reply in replies]
        assert lengths == [params["max_new_tokens"] for _, params, _ in requests]
    print(f"{name}: {', '.join(f'{each:.2f}' for each in times)} s")
    return statistics.median(times)


def time_updates(server: sidecar.Runtime, model: Any, count: int) -> None:
    """Every other update sends fresh copies, which the trainer drops at once."""
    worker, times = server.get_server_info()["worker_pid"], []
    for step in range(1, count + 1):
        model.model.norm.weight.data.neg_()
        tensors = {
            name: each.clone() if step % 2 else each for name, each in model.named_parameters()
        }
        torch.cuda.synchronize()
        started = time.perf_counter()
        server.update_weights_from_tensor(tensors)
        times.append(time.perf_counter() - started)
        del tensors
        if step % max(count // 5, 1) == 0:
            assert server.verify_weights(model) == []
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            hosts = [psutil.Process(pid).memory_info().rss / 2**20 for pid in (os.getpid(), worker)]
            print(
                f"update {step:3}: {(total - free) / 2**30:.2f} GiB of the GPU in use; "
                f"on the host, the trainer has {hosts[0]:.0f} MiB, the worker {hosts[1]:.0f} MiB"
            )
    print(f"an update over CUDA IPC: {statistics.median(times):.3f} s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--updates", type=int, default=50)
    args = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(args.model)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    kv_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    arguments = {
        "load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True,
        "enable_memory_saver": True, "context_length": 8192, "max_total_tokens": 2**35 // kv_bytes,
    }  # fmt: skip
    with sidecar.Engine(args.model, **arguments) as engine:
        engine.update_weights_from_model(model)
        local = time_rollouts("in-process, in one call", engine, in_one_call, args.runs)
    with sidecar.Runtime(args.model, weights_transport="cuda_ipc", **arguments) as server:
        server.update_weights_from_model(model)
        remote = time_rollouts("as 512 HTTP requests", server, one_by_one, args.runs)
        print(f"HTTP takes {remote / local - 1:+.1%}")
        time_updates(server, model, args.updates)
        started = time.perf_counter()
        sidecar.Client(server.url, weights_transport="safetensors").update_weights_from_model(model)
        print(f"an update as safetensors: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
