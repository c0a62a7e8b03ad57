"""The server's arguments in the shape of vLLM's config, as far as TRL reads it."""

from typing import Any


def vllm_config(info: dict[str, Any]) -> dict[str, Any]:
    lora = {"max_lora_rank": info["max_lora_rank"], "max_loras": info["max_loras_per_batch"]}
    return {
        "model_config": {
            "dtype": f"torch.{info['dtype']}",
            "max_model_len": info["context_length"],
            "quantization": info["quantization"] or info["torchao_config"] or None,
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": True,
        },
        "parallel_config": {"tensor_parallel_size": info["tp_size"], "data_parallel_size": 1},
        "lora_config": lora if lora["max_loras"] else None,
        "weight_transfer_config": None,
    }
