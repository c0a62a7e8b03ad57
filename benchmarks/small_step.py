"""How far one small step moves a bf16 engine's logprobs, against how far it moves the trainer's.

A trained model takes one step of Adam on a text, which is then scored by both. The text is long, so
that its mean logprob stands out from bf16's noise: Python's own language reference.
"""

import argparse
import copy
from contextlib import nullcontext
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import sidecar

TRAINERS = ["fp32", "autocast", "lora-fp32", "lora-autocast"]
LENGTH, BATCH = 256, 32


def mean_logprob(model: Any, ids: torch.Tensor, scope: Any) -> float:
    """With gradients on, it also leaves those of the negative."""
    total = 0.0
    for batch in ids.split(BATCH):
        with scope():
            logits = model(batch, use_cache=False).logits[:, :-1]
        logprobs = logits.float().log_softmax(2).gather(2, batch[:, 1:, None])
        share = logprobs.double().sum() / ids[:, 1:].numel()
        if share.requires_grad:
            share.neg().backward()
        total += share.item()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 5e-6, 2e-5])
    parser.add_argument("--sequences", type=int, default=384)
    parser.add_argument("--http", action="store_true", help="through a server")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    first = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    start = sidecar.Runtime if args.http else sidecar.Engine
    with start(args.model, dtype="bfloat16", context_length=512, max_total_tokens=2**15) as engine:
        tokens = engine.get_tokenizer()("\n".join(topics.values()), verbose=False)["input_ids"]
        ids = torch.tensor(tokens[: args.sequences * LENGTH], device=device).view(-1, LENGTH)

        def engines_mean() -> float:
            return torch.tensor(engine.logprobs(ids.tolist()), dtype=torch.float64).mean().item()

        for trainer in TRAINERS:
            autocast = partial(torch.autocast, device, torch.bfloat16)
            scope = autocast if "autocast" in trainer else nullcontext
            for rate in args.rates:
                model: Any = copy.deepcopy(first).to(device)
                if "lora" in trainer:
                    torch.manual_seed(0)
                    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
                    model = peft.get_peft_model(model, config)
                with engine.handover(model):
                    trainers_move = -mean_logprob(model, ids, scope)
                engines_move = -engines_mean()
                with engine.handover(model), torch.no_grad():
                    torch.optim.Adam(model.parameters(), rate).step()
                    trainers_move += mean_logprob(model, ids, scope)
                engines_move += engines_mean()
                print(
                    f"{trainer:13}  rate {rate:.0e}  the trainer moves {trainers_move:8.5f} nats, "
                    f"and the engine {engines_move / trainers_move:.2f} of that",
                    flush=True,
                )


if __name__ == "__main__":
    main()
