"""How many n-gram drafts a real model accepts, on word problems and on code.

A draft is accepted if the model samples the same tokens, and drafts never change what it samples.
So the rollouts are made once, without speculation, and the drafter is replayed over them.
The prompts are model-written.
"""

import argparse
import json
from array import array
from pathlib import Path

from sidecar.speculative.ngrams import NgramDrafter

import sidecar
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.scheduler.request import Request

TASKS = {
    "word problems": [
        "A bakery makes 48 rolls in the morning and 36 in the afternoon. It packs them in bags of "
        "6 and sells each bag for $4. How much money does it take in? Think step by step.",
        "Mara reads 12 pages a day on weekdays and 30 a day at weekends. How many pages does she "
        "read in 3 weeks? Think step by step.",
        "A tank holds 250 litres. It is 40% full, and a pump adds 15 litres a minute. How many "
        "minutes does it take to fill the tank? Think step by step.",
        "Tickets cost $9 for adults and $5 for children. A family of 2 adults and 3 children pays "
        "with a $50 bill. How much change do they get? Think step by step.",
        "A train covers 180 km in 2 hours, and then 120 km in 3 hours. What is its average speed "
        "over the whole trip? Think step by step.",
        "Tom has three times as many marbles as Ana. Together they have 64. Tom gives Ana 7. How "
        "many does each have now? Think step by step.",
    ],
    "code": [
        "Write a Python function that returns the n-th Fibonacci number, with a docstring.",
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a Python function that counts how often each word occurs in a text file.",
        "Write a Python class for a stack with push, pop and a minimum in constant time.",
        "Write a Python function that checks whether the brackets in a string are balanced.",
        "Write a Python function that finds a value in a sorted list by binary search.",
    ],
}
TEMPERATURES = (0.6, 1.0)
SAMPLES, VISITS, MAX_TOKENS = 8, 2, 256
SIZES = (1, 3, 7)


def roll_out(model: str) -> dict[str, list[list[dict]]]:
    """For each task and temperature, the replies of each visit to its prompts."""
    rollouts = {}
    with sidecar.Engine(model, random_seed=0, context_length=512) as engine:
        for task, questions in TASKS.items():
            chats = [[{"role": "user", "content": each}] for each in questions]
            prompts = engine.get_tokenizer().apply_chat_template(chats, add_generation_prompt=True)
            for temperature in TEMPERATURES:
                params = {"n": SAMPLES, "temperature": temperature, "max_new_tokens": MAX_TOKENS}
                rollouts[f"{task} at {temperature}"] = [
                    engine.generate(None, params, prompts["input_ids"]) for _ in range(VISITS)
                ]
    return rollouts


def tokens_a_step(drafter: NgramDrafter, replies: list[dict], size: int) -> float:
    """Replay the samples in step, so that each drafts only from what the others have by then."""
    futures = {}
    for reply in replies:
        engine_request = EngineRequest("", array("i", reply["prompt_ids"]), SamplingParams(), 0)
        drafter.join(request := Request(engine_request, print))
        request.tokens.append(reply["output_ids"][0])
        futures[request] = reply["output_ids"][1:]
    num_tokens, num_steps = sum(map(len, futures.values())), 0
    while futures:
        running = [*futures]
        for request, draft in zip(running, drafter.propose(running, None, size), strict=True):
            count = 1 + len(draft.path(futures[request]))
            num_steps += bool(futures[request])
            request.tokens.extend(futures[request][:count])
            del futures[request][:count]
            if not futures[request]:
                drafter.leave(request)
                del futures[request]
    return num_tokens / num_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rollouts", type=Path, help="keep them in this file, or read them there")
    flags = parser.parse_args()
    if flags.rollouts and flags.rollouts.exists():
        rollouts = json.loads(flags.rollouts.read_text())
    else:
        rollouts = roll_out(flags.model)
        if flags.rollouts:
            flags.rollouts.write_text(json.dumps(rollouts))
    print(f"Tokens a step with up to {SIZES} drafted, at each visit to the prompts")
    for name, visits in rollouts.items():
        drafters = {size: NgramDrafter(capacity=10**7) for size in SIZES}
        cells = (
            ", ".join(f"{tokens_a_step(drafters[size], replies, size):.2f}" for size in SIZES)
            for replies in visits
        )
        print(name, *cells, sep=" | ")


if __name__ == "__main__":
    main()
