"""Tiny TRL trainers, with each rollout held to a plain copy of the model as it then is."""

import copy
import importlib.util
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers

from tests.tiny import Tiny, save_byte_tokenizer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or each trainer reports to the Hub

KINDS = ["grpo", "rloo"]
if importlib.util.find_spec("trl.experimental.online_dpo"):  # gone in TRL 1.21
    KINDS.append("online-dpo")
TEMPERATURE = 0.7
QUESTIONS = [f"Tell me about the number {7**power}, please." for power in range(8)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
SMALL = {"max_total_tokens": 8192, "max_running_requests": 16}


def make_tokenizer(folder):
    save_byte_tokenizer(folder, adds_bos=True)
    return transformers.AutoTokenizer.from_pretrained(
        folder, pad_token="<tool>", chat_template=TEMPLATE
    )


def tool_calling(tokenizer, calls=None):
    """The tokenizer, changed in place, and settings under which each turn is one tool call."""
    call = '<tool_call>\n{"name": "double", "arguments": {"number": 2}}\n</tool_call>'
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens(["<|im_start|>", call])
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    call_id, end_id = tokenizer.convert_tokens_to_ids([call, "<|im_end|>"])

    def double(number: int) -> int:
        """Double a number.

        Args:
            number: The number.
        """
        if calls is not None:
            calls.append(number)
        return 2 * number

    return tokenizer, {
        "extras": {"tools": [double]},
        "generation_kwargs": {"logit_bias": {call_id: 50, end_id: 100}, "min_new_tokens": 1},
        "max_completion_length": 120,
        "max_tool_calling_iterations": 1,
    }


def reward(completions, **_):
    return [float(sum(map(ord, str(completion))) % 7) for completion in completions]


def make_trainer(
    kind, model, tokenizer, folder, prompts=QUESTIONS, extras=(), columns=(), **settings
):
    dataset = datasets.Dataset.from_dict({"prompt": prompts, **dict(columns)})
    common = {
        "output_dir": str(folder), "max_steps": 3, "learning_rate": 0.02, "bf16": False,
        "temperature": TEMPERATURE, "per_device_train_batch_size": 4, "logging_steps": 1,
        "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True,
        "lr_scheduler_type": "constant",
    }  # fmt: skip
    if kind == "online-dpo":
        online_dpo = pytest.importorskip("trl.experimental.online_dpo", reason="gone in TRL 1.21")
        args = online_dpo.OnlineDPOConfig(**common | {"max_new_tokens": 6} | settings)
        trainer_class, extras = (
            online_dpo.OnlineDPOTrainer,
            {"ref_model": copy.deepcopy(model), **dict(extras)},
        )
    else:
        config_class, trainer_class = (
            getattr(trl, f"{kind.upper()}{each}") for each in ("Config", "Trainer")
        )
        lengths = {"max_completion_length": 6, "num_generations": 2, "beta": 0.0}
        args = config_class(**common | lengths | settings)
    return trainer_class(
        model=model, args=args, train_dataset=dataset, eval_dataset=dataset,
        processing_class=tokenizer, **{"reward_funcs": reward, **dict(extras)},
    )  # fmt: skip


class Watch:
    """`snapshot` returns a plain model with the trainer's current weights."""

    def __init__(self, trainer, engine, snapshot=None):
        self.rollouts, self.sync_steps = [], []
        generate, update = engine.generate, engine.update_weights_from_model
        snapshot = snapshot or (lambda: trainer.model)

        def checked_generate(*arguments, **options):
            replies = generate(*arguments, **options)
            if not replies[0]["output_ids"]:  # a teacher's scores
                return replies
            with torch.random.fork_rng():
                oracle = Tiny(snapshot(), None)
            gap = max(oracle.gaps(reply, TEMPERATURE).max().item() for reply in replies)
            assert gap < 1e-4, f"the engine is {gap} from the trainer"
            self.rollouts.append((trainer.state.global_step, replies))
            return replies

        def counted_update(*arguments, **options):
            self.sync_steps.append(trainer.state.global_step)
            return update(*arguments, **options)

        engine.generate, engine.update_weights_from_model = checked_generate, counted_update

    @property
    def steps(self):
        return [step for step, _ in self.rollouts]

    @property
    def outputs(self):
        return [[reply["output_ids"] for reply in replies] for _, replies in self.rollouts]
