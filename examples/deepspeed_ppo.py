"""PPO on DeepSpeed ZeRO-3, with the task and the loss of `ppo.py`.

    torchrun --standalone --nproc-per-node 1 examples/deepspeed_ppo.py

It needs the `deepspeed` extra. Each rank has its own engines. On the CPU, set DS_ACCELERATOR=cpu.
"""

import argparse

import deepspeed
import torch
from ppo import PROMPTS, SAMPLING, ActorCritic, add_arguments, judge_rollouts, losses, make_batch

import sidecar
from sidecar.integrations.deepspeed import generating


def main() -> None:
    args = add_arguments(argparse.ArgumentParser(description=__doc__)).parse_args()
    has_gpu = torch.cuda.is_available()
    deepspeed.init_distributed("nccl" if has_gpu else "gloo")
    rank = torch.distributed.get_rank()

    model = ActorCritic(args.model)
    config = {
        "train_micro_batch_size_per_gpu": len(PROMPTS) * SAMPLING["n"],
        "gradient_clipping": 1.0,
        "bf16": {"enabled": has_gpu},
        "zero_optimization": {"stage": 3},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    trainer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    small = {"context_length": 256, "max_total_tokens": 4096, "max_running_requests": 32}
    small["enable_deterministic_inference"] = has_gpu  # for the training pass's very bits
    seed = args.seed * torch.distributed.get_world_size() + rank
    with (
        sidecar.Engine(args.model, enable_memory_saver=True, random_seed=seed, **small) as actor,
        sidecar.Engine(args.model, **small) as reference,
        sidecar.Engine(args.reward_model) as judge,
    ):
        for step in range(1, args.steps + 1):
            with generating(actor, trainer):
                rollouts = actor.generate(PROMPTS, SAMPLING, return_logprob=True)
            reviews, logits = judge_rollouts(rollouts, judge)
            batch, kl = make_batch(rollouts, reference, logits)
            for loss in losses(trainer, batch, trainer.device):
                trainer.backward(loss)
                trainer.step()
            if rank == 0:
                print(
                    f"step {step:2}  sentiment {logits.mean():5.2f}  KL {kl:5.2f}  {reviews[0]!r}"
                )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
