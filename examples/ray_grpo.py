"""GRPO on Ray: on each GPU, a trainer actor and an engine actor take turns with the memory.

Weights go from each trainer to the engine beside it, by CUDA IPC. Without GPUs it runs on the CPU,
and they go as safetensors. The task is that of `grpo.py`: answer a sum, and then stop.
It needs `ray` and the `server` extra.
"""

import argparse
import random
import re
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import sidecar
from sidecar import training

PROMPTS_PER_REPLICA = 4
SAMPLING = {"n": 8, "temperature": 1.0, "max_new_tokens": 12}

Rollout = dict[str, Any]


@ray.remote
class Sampler:
    """The engine's actor: it serves the policy, and rewards its samples."""

    def __init__(self, model: str, seed: int) -> None:
        # Ray shows an actor only its own GPU. The server ends when this process does.
        self.engine = sidecar.Runtime(
            model, enable_memory_saver=True, random_seed=seed,
            enable_deterministic_inference=bool(ray.get_gpu_ids()),
        )  # fmt: skip

    def url(self) -> str:
        return self.engine.url

    def roll_out(self, sums: list[tuple[int, int]]) -> list[list[Rollout]]:
        """A group of rollouts for each sum, with their rewards."""
        chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
        prompts = self.engine.get_tokenizer().apply_chat_template(chats, add_generation_prompt=True)
        rollouts = self.engine.generate(None, SAMPLING, prompts["input_ids"], return_logprob=True)
        size = int(SAMPLING["n"])
        for index, rollout in enumerate(rollouts):
            has_stopped = rollout["meta_info"]["finish_reason"]["type"] == "stop"
            is_right = re.findall(r"\d+", rollout["text"])[-1:] == [str(sum(sums[index // size]))]
            rollout["reward"] = float(has_stopped and is_right)
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]


@ray.remote
class Trainer:
    """The trainer's actor: it takes the steps, and sends its weights to the engine beside it."""

    def __init__(self, model: str, engine_url: str, learning_rate: float) -> None:
        from transformers import AutoModelForCausalLM

        self.device = "cuda" if ray.get_gpu_ids() else "cpu"
        self.policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(
            self.device
        )
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), lr=learning_rate, fused=True)
        self.engine = sidecar.Client(engine_url)
        self.dtype = getattr(torch, self.engine.get_server_info()["dtype"])

    def host_group(self) -> tuple[str, int]:
        address = ray.util.get_node_ip_address()
        self.store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
        return address, self.store.port

    def join_group(self, host: tuple[str, int], rank: int, size: int) -> None:
        backend = "nccl" if self.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.TCPStore(*host), rank=rank, world_size=size)

    def step(self, groups: list[list[Rollout]]) -> tuple[float, float]:
        """Return the mean reward, and the engine's largest logprob error."""
        with self.engine.handover(self.policy):
            gap = max(self.accumulate_gradients(group) for group in groups)
            for parameter in self.policy.parameters() if dist.is_initialized() else ():
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            torch.cuda.empty_cache()  # the engine is another process, and cannot do it for us
        rewards = [each["reward"] for group in groups for each in group]
        return sum(rewards) / len(rewards), gap

    def accumulate_gradients(self, group: list[Rollout]) -> float:
        logprobs = training.logprobs(self.policy, group, dtype=self.dtype)
        rewards = torch.tensor([each["reward"] for each in group], device=self.device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        loss = -advantages @ torch.stack([row.mean() for row in logprobs])
        (loss / (len(group) * PROMPTS_PER_REPLICA)).backward()
        sampled = [row[0] for each in group for row in each["meta_info"]["output_token_logprobs"]]
        return (torch.cat(logprobs).detach().cpu() - torch.tensor(sampled)).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--replicas", type=int, help="default: one for each GPU")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    if not ray.is_initialized():
        ray.init(include_dashboard=False)
    num_gpus = int(ray.cluster_resources().get("GPU", 0))
    count = args.replicas or max(num_gpus, 1)
    bundles = placement_group([{"CPU": 1, "GPU": 1} if num_gpus else {"CPU": 1}] * count)
    ray.get(bundles.ready(), timeout=60)

    def half_of(bundle: int) -> dict[str, Any]:
        """Two such halves land on one GPU. Ray only counts them, and limits no memory."""
        strategy = PlacementGroupSchedulingStrategy(bundles, bundle)
        return {
            "num_cpus": 0.5,
            "num_gpus": 0.5 if num_gpus else 0,
            "scheduling_strategy": strategy,
        }

    samplers, trainers = [], []
    for rank in range(count):
        seed = args.seed * count + rank  # or the replicas would draw the same noise
        samplers.append(Sampler.options(**half_of(rank)).remote(args.model, seed))
        url = samplers[rank].url.remote()
        trainers.append(
            Trainer.options(**half_of(rank)).remote(args.model, url, args.learning_rate)
        )
    if count > 1:
        host = trainers[0].host_group.remote()
        ray.get([each.join_group.remote(host, rank, count) for rank, each in enumerate(trainers)])

    rng = random.Random(args.seed)
    for step in range(1, args.steps + 1):
        results = []
        for sampler, trainer in zip(samplers, trainers, strict=True):
            sums = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(PROMPTS_PER_REPLICA)]
            results.append(trainer.step.remote(sampler.roll_out.remote(sums)))
        rewards, gaps = zip(*ray.get(results), strict=True)
        print(
            f"step {step:2}  reward {sum(rewards) / count:.2f}  logprob gap {max(gaps):.0e}",
            flush=True,
        )
    remove_placement_group(bundles)  # which ends its actors


if __name__ == "__main__":
    main()
