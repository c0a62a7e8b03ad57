"""Many clients against one server on loopback, with random disconnects and weight updates.

The model is a tiny random one, so the load is on the server. Each answer is checked: its rid, its
length and, for some, its logprobs against transformers with the weights that it names. At the end,
all clients leave a paused engine, which must then hold nothing.

The samples of clients that may leave end by a stop token, and the others by length. So the engine's
count of the latter must equal the number of their answers.
"""

import argparse
import asyncio
import copy
import random
import tempfile
import time
from collections import Counter
from typing import Any

import psutil
import torch
import transformers

import sidecar

VOCAB, NUM_MODELS = 512, 3
PATIENCE_S = 60


class Soak:
    """The clients, the trainer and the memory watch of one run, and what they count."""

    def __init__(self, server: sidecar.Runtime, models: list[Any], seconds: float) -> None:
        self.server, self.models = server, models
        self.end = time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self.worst_gap = 0.0

    async def ask(self, rid: str, draw: random.Random, may_leave: bool) -> None:
        prompt, length = draw.choices(range(VOCAB), k=draw.randint(1, 40)), draw.randint(1, 12)
        params: dict[str, Any] = {"max_new_tokens": length, "ignore_eos": True}
        if may_leave:
            params |= {"min_new_tokens": length - 1, "stop_token_ids": [0], "logit_bias": {0: 100}}
        streams = draw.random() < 0.3
        answer = await self.server.async_generate(
            None, params, prompt, rid=rid, return_logprob=True, stream=streams
        )
        replies = [each async for each in answer] if streams else [answer]
        (reply,) = [each for each in replies if each["meta_info"]["finish_reason"]]
        assert (reply["meta_info"]["id"], reply["prompt_ids"]) == (rid, prompt)
        assert len(reply["output_ids"]) == length
        assert reply["meta_info"]["finish_reason"]["type"] == ("stop" if may_leave else "length")
        if not may_leave and draw.random() < 0.05:
            self.check_logprobs(reply)

    @torch.no_grad()
    def check_logprobs(self, reply: Any) -> None:
        ids = torch.tensor(reply["prompt_ids"] + reply["output_ids"])
        given = torch.tensor([row[0] for row in reply["meta_info"]["output_token_logprobs"]])
        for span in reply["meta_info"]["weight_versions"]:
            rows = self.models[int(span["version"]) % NUM_MODELS](ids[None, :-1]).logits[0]
            expected = rows.log_softmax(1).gather(1, ids[1:, None])[-len(given) :, 0]
            gap = (given - expected)[span["start"] : span["end"]].abs().max().item()
            self.worst_gap = max(self.worst_gap, gap)
        self.counts["rescored"] += 1

    async def client(self, number: int) -> None:
        draw = random.Random(number)
        while time.monotonic() < self.end:
            self.counts["sent"] += 1
            may_leave = draw.random() < 0.3
            asking = self.ask(str(self.counts["sent"]), draw, may_leave)
            try:
                await asyncio.wait_for(asking, draw.uniform(0, 3) if may_leave else PATIENCE_S)
                self.counts["answered in time" if may_leave else "answered"] += 1
            except TimeoutError:
                assert may_leave, f"a request had no answer in {PATIENCE_S} s"
                self.counts["disconnected"] += 1

    def update(self) -> None:
        """Send the next model. Every other update comes in the middle of the running requests."""
        self.counts["updates"] += 1
        version = self.counts["updates"]
        if version % 2:
            self.server.pause_generation("retract")
        model = self.models[version % NUM_MODELS]
        self.server.update_weights_from_model(model, weight_version=str(version))
        self.server.continue_generation()

    async def trainer(self) -> None:
        while time.monotonic() < self.end:
            await asyncio.sleep(1)
            await asyncio.to_thread(self.update)

    async def watch_memory(self, seconds: float) -> None:
        server = psutil.Process(self.server.pid)
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            ours, workers = (
                each.memory_info().rss / 2**20 for each in (server, *server.children())
            )
            print(f"{self.counts['sent']:7} sent: server {ours:.0f} MiB, worker {workers:.0f} MiB")

    async def leave_a_pause(self, num_clients: int) -> None:
        """Check that a disconnect aborts its sample. Under a pause, nothing else would end it."""
        await self.wait_for_unfinished(0)
        self.server.pause_generation("in_place")
        before = Counter(self.state()["totals"])
        asking = [
            asyncio.create_task(self.ask(f"left {number}", random.Random(number), True))
            for number in range(num_clients)
        ]
        await self.wait_for_unfinished(num_clients)
        for each in asking:
            each.cancel()
        await self.wait_for_unfinished(0)
        ended = Counter(self.state()["totals"]) - before
        assert ended.keys() == {"finished_by_abort", "prompt_tokens"}, ended
        assert ended["finished_by_abort"] == num_clients, ended

    async def wait_for_unfinished(self, count: int) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            state = self.state()
            if (found := state["num_running_reqs"] + state["num_waiting_reqs"]) == count:
                return
            assert time.monotonic() < deadline, f"{found} samples are unfinished, not {count}"
            await asyncio.sleep(0.1)

    def state(self) -> dict[str, Any]:
        """Ask through a new client: the old one would tell the server which calls it has left."""
        return sidecar.Client(self.server.url).get_server_info()["internal_states"][0]

    async def run(self, num_clients: int) -> None:
        clients = map(self.client, range(num_clients))
        await asyncio.gather(
            self.trainer(), self.watch_memory(self.end - time.monotonic()), *clients
        )
        await self.leave_a_pause(num_clients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, initializer_range=0.15, max_position_embeddings=64,
    )  # fmt: skip
    models = [
        transformers.LlamaForCausalLM(copy.deepcopy(config)).eval() for _ in range(NUM_MODELS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with sidecar.Runtime(
            folder, device="cpu", load_format="dummy", skip_tokenizer_init=True
        ) as server:
            server.update_weights_from_model(models[0], weight_version="0")
            soak = Soak(server, models, args.seconds)
            asyncio.run(soak.run(args.clients))
            state = soak.state()

    counts, totals = soak.counts, Counter(state["totals"])
    print(f"{dict(counts)}; the engine counts {dict(totals)}")
    print(f"logprobs are within {soak.worst_gap:.1e} of transformers'")
    assert totals["finished_by_length"] == counts["answered"] > 0
    # A client that left may have done so before its request arrived, or after it had finished.
    unheard = totals["finished_by_stop"] - counts["answered in time"]
    aborted = totals["finished_by_abort"] - args.clients
    assert unheard >= 0 and unheard + aborted <= counts["disconnected"]
    assert counts["disconnected"] and state["num_used_tokens"] == 0
    assert counts["rescored"] and soak.worst_gap < 1e-4


if __name__ == "__main__":
    main()
