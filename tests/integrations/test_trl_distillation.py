"""TRL's distillation trainers, with each rollout held to the student's own forward pass."""

import importlib
import math

import peft
import pytest
import torch

import sidecar
from sidecar.integrations.trl import top_logprobs, use_sidecar, with_sidecar
from tests.integrations.watched import (
    CHATS,
    SMALL,
    TEMPERATURE,
    Watch,
    datasets,
    make_tokenizer,
    reward,
)
from tests.server.threaded import ThreadedServer
from tests.tiny import EOS, Tiny, state_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory)")

ANSWERED = [[*chat, {"role": "assistant", "content": "It is odd."}] for chat in CHATS]
# For each: its module, its dataset's columns, and its own settings.
TRAINERS = {
    "Distillation": ("trl", {"prompt": CHATS}, {}),
    "ServerDistillation": ("trl.experimental.server_distillation", {"prompt": CHATS}, {}),
    "GKD": ("trl.experimental.gkd", {"messages": ANSWERED}, {"lmbda": 1.0}),
    "GOLD": ("trl.experimental.gold", {"messages": ANSWERED}, {"lmbda": 1.0}),
    "IWOPD": ("trl.experimental.iw_opd", {"messages": ANSWERED}, {}),
    "SDFT": (
        "trl.experimental.sdft",
        {"prompt": CHATS, "privileged_context": ["It is odd."] * len(CHATS)},
        {"num_generations": 2, "teacher_model_kind": "live"},
    ),
    "SDPO": (
        "trl.experimental.sdpo",
        {"prompt": CHATS},
        {"num_generations": 2, "teacher_model_kind": "live", "distillation_weight": 0.5},
    ),
}


@pytest.fixture(scope="module")
def teacher(tinies):
    tiny = tinies("qwen3")
    with ThreadedServer(tiny.path, device="cpu", **SMALL) as server:
        server.tiny = tiny
        yield server


def make_distiller(
    model, teacher_path, tokenizer, folder, name, wrap=lambda kind: kind, extras=(), **settings
):
    module, columns, own = TRAINERS[name]
    config, kind = (
        getattr(importlib.import_module(module), name + each) for each in ("Config", "Trainer")
    )
    common = {
        "output_dir": str(folder), "max_steps": 2, "learning_rate": 0.02, "bf16": False,
        "temperature": TEMPERATURE, "per_device_train_batch_size": 2, "logging_steps": 1,
        "gradient_accumulation_steps": 2, "report_to": "none", "save_strategy": "no",
        "disable_tqdm": True, "use_cpu": True, "gradient_checkpointing": False,
        "max_new_tokens" if name == "GKD" else "max_completion_length": 6,
    }  # fmt: skip
    extras = {"reward_funcs": reward} | dict(extras) if name == "SDPO" else dict(extras)
    if name[:2] != "SD" and "teacher_model_server_url" not in settings:
        extras["teacher_model"] = str(teacher_path)
    return wrap(kind)(
        model=model, args=config(**common | own | settings),
        train_dataset=datasets.Dataset.from_dict(columns), processing_class=tokenizer, **extras,
    )  # fmt: skip


@pytest.fixture
def build(tiny, teacher, tmp_path):
    parts = teacher.tiny.path, make_tokenizer(tmp_path / "tokenizer"), tmp_path
    return lambda *given, **settings: make_distiller(
        tiny.trained().model, *parts, *given, **settings
    )


def note_batches(trainer):
    """The prompt and the completion of each row that the loss is computed on."""
    rows, compute_loss = [], trainer.compute_loss

    def noting(model, inputs, **options):
        if "labels" in inputs:
            ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
            trained = inputs["labels"] != -100
            pairs = zip(ids, mask & ~trained, ids, trained, strict=True)
        else:
            keys = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
            pairs = zip(*(inputs[key] for key in keys), strict=True)
        rows.extend((a[b.bool()].tolist(), c[d.bool()].tolist()) for a, b, c, d in pairs)
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = noting
    return rows


@pytest.mark.parametrize("name", [each for each in TRAINERS if each != "ServerDistillation"])
def test_the_student_trains_on_samples_of_its_current_weights(build, name):
    trainer = build(name)
    trainer.generation_config.eos_token_id = ends = [EOS, *range(40, 100)]
    if "eos_token_id" in trainer.generation_kwargs:
        trainer.generation_kwargs["eos_token_id"] = ends
    before, states = trainer.model.lm_head.weight.clone(), []
    with use_sidecar(trainer, **SMALL) as engine:
        watched, trained = Watch(trainer, engine), note_batches(trainer)
        trainer.model.model.norm.weight.register_hook(lambda _: states.append(state_of(engine)))
        trainer.train()
    assert watched.steps == watched.sync_steps == [0, 1]
    assert states and all("weights" in each["released_tags"] for each in states)
    sampled = [(x["prompt_ids"], x["output_ids"]) for _, each in watched.rollouts for x in each]
    assert sorted(trained) == sorted(sampled) and len(sampled) == 8
    assert all(len(ids) == 6 or ids[-1] in ends for _, ids in sampled)
    assert len({len(ids) for _, ids in sampled}) > 1
    assert (trainer.model.lm_head.weight != before).any()
    assert 0 < trainer.state.log_history[1]["sidecar/logprob_gap"] < 1e-4


@pytest.mark.parametrize("seq_kd", [False, True])
def test_gkd_leaves_its_off_policy_batches_to_trl(build, seq_kd):
    trainer = build("GKD", lmbda=0.5, seq_kd=seq_kd, max_steps=3)
    with use_sidecar(trainer, **SMALL) as engine:
        watched, trained = Watch(trainer, engine), note_batches(trainer)
        trainer.train()
    sampled = [ids for outputs in watched.outputs for ids in outputs]
    others = [trainer.processing_class.decode(ids) for _, ids in trained if ids not in sampled]
    assert sampled and others and len(sampled) + len(others) == 12
    assert {"It is odd." in each for each in others} == {not seq_kd}


def test_an_averaged_teacher_adapter_is_not_sampled_from(build):
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    trainer = build("SDFT", extras={"peft_config": lora}, teacher_model_kind="ema")
    with use_sidecar(trainer, **SMALL) as engine:
        watched = Watch(trainer, engine)
        trainer.train()
    assert watched.steps == [0, 1] and "teacher" in trainer.model.peft_config


def check_teachers_answers(trainer, oracle):
    """Holds what the trainer is told to a forward pass, and returns the answers."""
    answers, ask = [], trainer.teacher_client.get_sequence_logprobs

    def checked(sequences, prompt_lengths, top_logprobs, temperature):
        answers.append(found := ask(
            sequences, prompt_lengths, top_logprobs=top_logprobs, temperature=temperature
        ))  # fmt: skip
        for row, (ids, start) in enumerate(zip(sequences, prompt_lengths, strict=True)):
            sample = {"prompt_ids": ids[:start], "output_ids": ids[start:]}
            whole = oracle().output_logprobs(sample, TEMPERATURE)
            top, own = whole.topk(top_logprobs), whole.gather(1, torch.tensor(ids[start:])[:, None])
            assert found["logprob_token_ids"][row] == top.indices.tolist()
            for key, expected in (("logprobs", top.values), ("actual_logprobs", own)):
                assert (torch.tensor(found[key][row]) - expected).abs().max() < 1e-4
        return found

    trainer.teacher_client.get_sequence_logprobs = checked
    return answers


@pytest.mark.parametrize(
    ("name", "is_by_url", "settings"),
    [
        ("ServerDistillation", True, {"beta": 0.0, "loss_top_k": 5}),
        ("ServerDistillation", False, {"beta": 0.5}),
        ("IWOPD", False, {"use_teacher_server": True}),
    ],
)
def test_an_engine_is_the_teachers_server(build, teacher, name, is_by_url, settings):
    def wrap(kind):
        return with_sidecar(kind, teacher=None if is_by_url else teacher, **SMALL)

    url = teacher.url if is_by_url else "unused"
    trainer = build(name, wrap, teacher_model_server_url=url, **settings)
    with trainer.rollout_engine as engine:
        watched = Watch(trainer, engine)
        answers = check_teachers_answers(trainer, lambda: teacher.tiny)
        trainer.train()
    assert watched.steps == [0, 1] and len(answers) == 4
    assert all(logs["grad_norm"] > 0 for logs in trainer.state.log_history[:2])


@pytest.mark.parametrize("name", ["SDFT", "SDPO"])
def test_a_self_teaching_trainer_asks_the_engine_that_it_samples_from(build, name):
    asking = {"use_teacher_server": True, "use_vllm": True, "vllm_mode": "server"}
    top = {"distillation_mode": "topk_logits", "distillation_topk": 4}
    top |= {"distillation_weight": 1.0} if name == "SDPO" else {}
    trainer = build(name, lambda kind: with_sidecar(kind, **SMALL), **asking, **top)
    with trainer.rollout_engine as engine:
        watched = Watch(trainer, engine)
        answers = check_teachers_answers(trainer, lambda: Tiny(trainer.model, None))
        trainer.train()
    assert watched.steps == watched.sync_steps == [0, 1] and len(answers) == 4


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_top_logprobs_as_tensors(cpu_engine, tiny, temperature):
    rows, starts = [[*range(5, 45)], [9, 8, 7], [3, 4]], [30, 1, 2]
    found = top_logprobs(cpu_engine, rows, starts, 3, temperature)
    assert found.mask.sum(1).tolist() == [10, 2, 0] and found.logprobs.shape == (3, 10, 3)
    assert (found.logprobs[~found.mask] == -math.inf).all()
    whole = torch.cat(
        [tiny.logits(ids)[start - 1 : -1] for ids, start in zip(rows, starts, strict=True)]
    )
    whole, own = (whole / temperature).log_softmax(1), rows[0][30:] + rows[1][1:]
    assert torch.equal(found.token_ids[found.mask], whole.topk(3).indices)
    assert (found.logprobs[found.mask] - whole.topk(3).values).abs().max() < 1e-4
    assert (found.own_logprobs[found.mask] - whole[range(12), own]).abs().max() < 1e-4
    with pytest.raises(sidecar.RequestError, match="start must"):
        top_logprobs(cpu_engine, rows, 0, 3)


def test_a_teacher_that_would_not_be_asked_or_reads_other_text_is_refused(
    build, teacher, monkeypatch
):
    with pytest.raises(sidecar.ConfigError, match="would not ask teacher"):
        use_sidecar(build("IWOPD"), teacher=teacher)
    shifted = {text: index + 1 for text, index in teacher.get_tokenizer().get_vocab().items()}
    monkeypatch.setattr(teacher.get_tokenizer(), "get_vocab", lambda: shifted)
    with pytest.raises(sidecar.ConfigError, match="other ids"):
        build(
            "ServerDistillation", lambda kind: with_sidecar(kind, teacher=teacher),
            teacher_model_server_url="unused",
        )  # fmt: skip
