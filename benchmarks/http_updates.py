"""Time weight updates to a server on the same GPU, and show that its memory stays flat.

The weights are random, in bf16. They go over CUDA IPC many times, and then once as safetensors.
"""

import argparse
import os
import statistics
from typing import Any

import psutil
import torch
import transformers

import sidecar
from sidecar.bench.clock import timed
from sidecar.bench.harness import used_gib


def time_updates(server: sidecar.Runtime, model: Any, count: int) -> None:
    """Every other update sends fresh copies, which the trainer drops at once."""
    worker, times = server.get_server_info()["worker_pid"], []
    for step in range(1, count + 1):
        model.model.norm.weight.data.neg_()
        tensors = {
            name: each.clone() if step % 2 else each for name, each in model.named_parameters()
        }
        times.append(timed(server.update_weights_from_tensor, tensors)[0])
        del tensors
        if step % max(count // 5, 1) == 0:
            assert server.verify_weights(model) == []
            hosts = [psutil.Process(pid).memory_info().rss / 2**20 for pid in (os.getpid(), worker)]
            print(
                f"update {step:3}: {used_gib():.2f} GiB of the GPU in use; "
                f"on the host, the trainer has {hosts[0]:.0f} MiB, the worker {hosts[1]:.0f} MiB"
            )
    print(f"an update over CUDA IPC: {statistics.median(times):.3f} s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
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
    with sidecar.Runtime(args.model, weights_transport="cuda_ipc", **arguments) as server:
        server.update_weights_from_model(model)
        time_updates(server, model, args.updates)
        client = sidecar.Client(server.url, weights_transport="safetensors")
        seconds, _ = timed(client.update_weights_from_model, model)
        print(f"an update as safetensors: {seconds:.1f} s")


if __name__ == "__main__":
    main()
