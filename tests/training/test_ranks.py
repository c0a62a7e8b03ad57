"""Two gloo ranks with different rollouts, against transformers' gradients in one process."""

import copy
from contextlib import nullcontext

import peft
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from sidecar import training
from tests.integrations.sharded import plain_copy, start_deepspeed
from tests.ranks import on_ranks
from tests.small_steps import in_bf16
from tests.tiny import with_adapter
from tests.training.answers import assert_same_gradients, loss_of, ours, rollouts, theirs
from tests.weights.test_engine_from_module import check_wrappers

RATE = 0.5


class ActorCritic(torch.nn.Module):
    """A user's module, which calls the training pass in its own `forward`."""

    def __init__(self, policy):
        super().__init__()
        torch.manual_seed(0)
        self.policy, self.value_head = policy, torch.nn.Linear(policy.config.hidden_size, 1)

    def forward(self, replies, score):
        if score is ours:
            *scores, hidden = ours(self.policy, replies, return_hidden_states=True)
        else:
            scores, hidden = theirs(self.policy, replies), [*map(self.their_states, replies)]
        return loss_of(*scores) + 0.1 * self.value_head(torch.cat(hidden)).square().mean()

    def their_states(self, reply):
        ids = torch.tensor([reply["prompt_ids"] + reply["output_ids"][:-1]])
        return self.policy.model(ids).last_hidden_state[0, -len(reply["output_ids"]) :]


def loss(model, replies, score=ours):
    if isinstance(getattr(model, "module", model), ActorCritic):
        return model(replies, score)
    return loss_of(*score(model, replies))


def micro_batches(rank, step):
    """The ranks differ in their numbers of tokens."""
    return [rollouts(4 * step + 2 * part + rank)[rank : 4 + 3 * rank] for part in range(2)]


def moved(model, template):
    now = plain_copy(model, template).state_dict()
    return {name: now[name] - each for name, each in template.state_dict().items()}


def expected_move(template):
    """Two steps, each over two micro-batches on each rank."""
    model = copy.deepcopy(template)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(2):
        for batch in micro_batches(0, step) + micro_batches(1, step):
            (loss(model, batch, theirs) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    return moved(model, template)


def train_in_torch(rank, wrapped):
    optimizer = torch.optim.SGD(wrapped.parameters(), RATE)
    for step in range(2):
        with torch.no_grad():  # as for old logprobs
            loss(wrapped, micro_batches(rank, step)[0])
        for part, batch in enumerate(micro_batches(rank, step)):
            with nullcontext() if part else getattr(wrapped, "no_sync", nullcontext)():
                (loss(wrapped, batch) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def with_fsdp2(template, has_own_head=False, **options):
    model, mesh = copy.deepcopy(template), init_device_mesh("cpu", (2,))
    units = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    if has_own_head:
        units += [model.model.embed_tokens, [model.model.norm, model.lm_head]]
    for each in (*units, model):
        fully_shard(each, mesh=mesh, **options)
    return model


def train_in_deepspeed(rank, template, stage):
    config = {
        "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2,
        "gradient_clipping": 0, "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20},
    }  # fmt: skip
    model = copy.deepcopy(template)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], RATE)
    trainer = start_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    for step in range(2):
        with torch.no_grad():
            loss(trainer, micro_batches(rank, step)[0])
        for batch in micro_batches(rank, step):
            trainer.backward(loss(trainer, batch))
            trainer.step()
    return model


def check_mixed_precision(rank, template):
    """FSDP's casts must not reach the fp32 residual, or the values would not be the engine's."""
    model = with_fsdp2(template, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    narrow = in_bf16(copy.deepcopy(template))
    actual, expected = (training.logprobs(each, rollouts(rank), 1) for each in (model, narrow))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.cat(actual).sum().backward()
    assert all(each.grad.dtype == torch.float32 for each in model.parameters())


def check_all(rank, tied, gemma, mixture, *others):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"])
    checkpointed = copy.deepcopy(gemma.model)
    checkpointed.gradient_checkpointing_enable()
    adapted = with_adapter(tied.model, config)
    special = tied.model, ActorCritic(checkpointed), mixture.model, adapted
    for template in (*special, *(each.model for each in others)):
        expected, is_plain = expected_move(template), template is tied.model
        models = {"ddp": copy.deepcopy(template), "fsdp2": with_fsdp2(template)}
        if template is mixture.model:
            models["fsdp2 with a unit for the head"] = with_fsdp2(template, has_own_head=True)
        for name, model in models.items():
            train_in_torch(rank, DistributedDataParallel(model) if name == "ddp" else model)
        for stage in (1, 2, 3) if is_plain else (3,):
            models[f"zero{stage}"] = train_in_deepspeed(rank, template, stage)
        for name, model in models.items():
            print(name, type(template).__name__)  # shown if the next line fails
            assert_same_gradients(moved(model, template), expected, 1e-3)
    check_mixed_precision(rank, gemma.model)
    check_wrappers(tied.trained())


def test_steps_under_ddp_fsdp2_and_zero_are_those_of_one_process(tinies, tmp_path):
    pytest.importorskip("deepspeed")
    families = "qwen3-tied", "gemma3", "qwen2-moe", "qwen3.5", "deepseek3", "gemma4", "falcon-h1"
    on_ranks(check_all, tmp_path, *map(tinies, families))
