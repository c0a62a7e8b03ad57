"""How far one small step moves a bf16 engine's logprobs, against how far it moves the trainer's.

A trained model takes one step of Adam on a text, which is then scored by both. The text is long, so
that a move stands out from bf16's noise: Python's own language reference. The ratio is given for
the mean over tokens, and for one that weighs each token by its move in fp32, which is less noisy.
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
LENGTH, BATCH = 256, 16


def logprobs(model: Any, ids: torch.Tensor, scope: Any = nullcontext) -> torch.Tensor:
    """With gradients on, it also leaves those of the negative mean."""
    rows = []
    for batch in ids.split(BATCH):
        with scope():
            logits = model(batch, use_cache=False).logits[:, :-1]
        own = logits.float().log_softmax(2).gather(2, batch[:, 1:, None])[..., 0]
        if own.requires_grad:
            (-own.sum() / ids[:, 1:].numel()).backward()
        rows.append(own.detach().cpu().double())
    return torch.cat(rows)


def ratio(engines: torch.Tensor, trainers: torch.Tensor) -> str:
    """Of the moves' sums, with its standard error over the sequences."""
    value = engines.sum() / trainers.sum()
    error = (engines - value * trainers).sum(1).norm() / trainers.sum().abs()
    return f"{value:.2f} ± {error:.2f}"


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

        def served() -> torch.Tensor:
            return torch.tensor(engine.logprobs(ids.tolist()), dtype=torch.float64)

        with torch.no_grad():
            first_in_fp32 = logprobs(first.to(device), ids)
        for trainer in TRAINERS:
            autocast = partial(torch.autocast, device, torch.bfloat16)
            scope = autocast if "autocast" in trainer else nullcontext
            for rate in args.rates:
                model: Any = copy.deepcopy(first)
                if "lora" in trainer:
                    torch.manual_seed(0)
                    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
                    model = peft.get_peft_model(model, config)
                with engine.handover(model):
                    trainers = -logprobs(model, ids, scope)
                engines = -served()
                with engine.handover(model), torch.no_grad():
                    torch.optim.Adam(model.parameters(), rate).step()
                    trainers += logprobs(model, ids, scope)
                engines += served()
                with torch.no_grad():
                    weights = logprobs(model, ids) - first_in_fp32
                print(
                    f"{trainer:13}  rate {rate:.0e}  the trainer moves {trainers.mean():8.5f} nats,"
                    f" and the engine {ratio(engines, trainers)} of that; weighted, "
                    f"{ratio(weights * engines, weights * trainers)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
