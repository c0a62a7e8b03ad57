"""The time of `Engine.handover` and the first token after it, for each kind of trainer."""

import argparse
import statistics
from contextlib import nullcontext
from functools import partial
from typing import Any

import peft
import torch
import transformers

import sidecar
from sidecar.bench.clock import timed

KV_BYTES, ROUNDS = 32 * 2**30, 9


def measure(engine: sidecar.Engine, model: Any, scope: Any = nullcontext) -> float:
    """The median, after a first round that compiles kernels. The step itself is not counted."""
    ids, rounds = torch.arange(1000, 1064, device="cuda"), []
    first_token = partial(engine.generate, None, {"max_new_tokens": 1}, ids.tolist())
    for _ in range(1 + ROUNDS):
        torch.cuda.empty_cache()
        handover = engine.handover(model)
        seconds = timed(handover.__enter__)[0]
        with scope():
            model(ids[None])
        for parameter in model.parameters():
            parameter.data += 1e-6 * parameter.requires_grad
        seconds += timed(partial(handover.__exit__, None, None, None))[0]
        rounds.append(seconds + timed(first_token)[0])
    return statistics.median(rounds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
    args = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(args.model)
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    def trainer(dtype: torch.dtype) -> Any:
        with torch.device("cuda"):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    with sidecar.Engine(
        args.model, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True,
        enable_memory_saver=True, context_length=8192, max_total_tokens=KV_BYTES // token_bytes,
        mem_fraction_static=0.85,
    ) as engine:  # fmt: skip
        autocast = partial(torch.autocast, "cuda", torch.bfloat16)
        adapter = peft.LoraConfig(r=16, target_modules="all-linear")
        print(f"bf16      {measure(engine, trainer(torch.bfloat16)):.3f} s")
        print(f"fp32      {measure(engine, trainer(torch.float32)):.3f} s")
        print(f"autocast  {measure(engine, trainer(torch.float32), autocast):.3f} s")
        adapted = peft.get_peft_model(trainer(torch.bfloat16), adapter)
        print(f"bf16 LoRA {measure(engine, adapted):.3f} s")


if __name__ == "__main__":
    main()
