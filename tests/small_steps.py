"""One realistic optimizer step, and how far it moves the logprobs of an engine and a trainer."""

import copy
from contextlib import nullcontext

import peft
import torch

from tests.tiny import Tiny, make_tiny, random_prompt, save_byte_tokenizer

# Of few distinct tokens, so that a step has something to learn that stands out from the noise.
SEQUENCES = [[token % 24 for token in random_prompt(64, seed)] for seed in range(4)]
LORA = {"r": 16, "lora_alpha": 256, "target_modules": "all-linear"}


def make_published(path):
    """As checkpoints are published: in bf16, so that a step is far under its weights' spacing."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
    model = make_tiny(path, "llama", initializer_range=0.02, **sizes).model
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    copy.deepcopy(model).bfloat16().save_pretrained(path)
    save_byte_tokenizer(path)
    return Tiny(model, path)


def in_bf16(model):
    """As `from_pretrained` loads it, which leaves rope's frequencies in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def with_new_adapter(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


def mean_logprob(model, scope=nullcontext):
    ids = torch.tensor(SEQUENCES, device=next(model.parameters()).device)
    with scope():
        logits = model(ids, use_cache=False).logits[:, :-1]
    return logits.double().log_softmax(2).gather(2, ids[:, 1:, None]).mean()


def step(model, learning_rate, scope=nullcontext):
    """One step of Adam. Return how far it has moved the trainer's mean logprob."""
    trained = [each for each in model.parameters() if each.requires_grad]
    before = mean_logprob(model, scope)
    before.neg().backward()
    torch.optim.Adam(trained, learning_rate).step()
    model.zero_grad()
    with torch.no_grad():
        return (mean_logprob(model, scope) - before).item()


def engine_logprob(engine, **options):
    return torch.tensor(engine.logprobs(SEQUENCES, **options), dtype=torch.float64).mean().item()


def assert_moved_alike(engines_move, trainers_move):
    assert 0.8 < engines_move / trainers_move < 1.2, (engines_move, trainers_move)
