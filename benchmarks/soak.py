"""Many RL steps on one GPU, to show that memory stays flat and logprobs stay right.

The trainer has random bf16 weights and takes a real AdamW step in each handover. It then fills all
free memory with NaN, and leaves that in torch's cache. At the end, engines are made and shut down.
"""

import argparse
import statistics
from typing import Any

import torch
import transformers

import sidecar

PROMPTS, PROMPT_TOKENS = 4, 64
SAMPLING = {"n": 4, "max_new_tokens": 16, "ignore_eos": True}


def used_gib() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def train(model: Any, optimizer: Any, rollouts: list[Any]) -> float:
    """Take a policy-gradient step on random rewards. Return the mean logprob gap."""
    ids = torch.tensor([each["prompt_ids"] + each["output_ids"] for each in rollouts]).cuda()
    logits = model(ids[:, :-1], logits_to_keep=SAMPLING["max_new_tokens"], use_cache=False).logits
    logprobs = logits.float().log_softmax(2).gather(2, ids[:, PROMPT_TOKENS:, None])[..., 0]
    (logprobs.mean(1) * torch.randn(len(ids), device="cuda")).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    sampled = [[row[0] for row in each["meta_info"]["output_token_logprobs"]] for each in rollouts]
    return (logprobs.detach().cpu() - torch.tensor(sampled)).abs().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="only its config is read")
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--engines", type=int, default=8)
    args = parser.parse_args()

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(args.model)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def start() -> sidecar.Engine:
        engine = sidecar.Engine(
            args.model, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True,
            enable_memory_saver=True, context_length=4096,
        )  # fmt: skip
        engine.update_weights_from_model(model)
        return engine

    def roll_out(engine: sidecar.Engine) -> list[Any]:
        prompts = torch.randint(config.vocab_size, (PROMPTS, PROMPT_TOKENS))
        return engine.generate(None, SAMPLING, prompts, return_logprob=True)

    with start() as engine:
        gaps = []
        for cycle in range(1, args.cycles + 1):
            rollouts = roll_out(engine)
            with engine.handover(model):
                gaps.append(train(model, optimizer, rollouts))
                free = torch.cuda.mem_get_info()[0] - 2**28
                torch.full([free // 2], torch.nan, dtype=torch.bfloat16, device="cuda")
                peak = used_gib()
            if cycle % max(args.cycles // 10, 1) == 0:
                print(
                    f"cycle {cycle:3}: gap {statistics.mean(gaps):.4f}, {peak:.2f} GiB used in "
                    f"training and {used_gib():.2f} GiB after"
                )
                gaps = []
        assert engine.verify_weights(model) == []
        train(model, optimizer, roll_out(engine))
        print(f"a step that is not synced changes {len(engine.verify_weights(model))} tensors")

    for count in range(1, args.engines + 1):
        with start() as engine:
            roll_out(engine)
        print(f"after {count} more engines: {used_gib():.2f} GiB used")


if __name__ == "__main__":
    main()
