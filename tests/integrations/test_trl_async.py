"""TRL's asynchronous trainers against a server, with their real worker on a thread."""

import copy
import importlib
import threading
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import sidecar
from sidecar.integrations.trl import use_sidecar, with_sidecar
from tests.integrations import flash_on_cpu
from tests.integrations.watched import CHATS, TEMPERATURE, datasets, make_tokenizer, reward, trl
from tests.tiny import Tiny, state_of
from tests.tiny_vision import tiny_vision_config

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory)")

DISTILLATION = "trl.experimental.async_distillation"


class WorkerThread(threading.Thread):
    """In place of the worker's process, which would take ten seconds to import torch."""

    pid, _popen = 0, True


@pytest.fixture
def build(tiny, tmp_path, monkeypatch):
    flash_on_cpu.install(monkeypatch)
    for module in ("trl.trainer.async_grpo_trainer", f"{DISTILLATION}.async_rollout_worker"):
        monkeypatch.setattr(f"{module}._scrub_child_env", lambda: None)
    tokenizer = make_tokenizer(tmp_path / "tokenizer")

    def make(name, server, extras=(), model=None, **settings):
        module = trl if name == "GRPO" else importlib.import_module(DISTILLATION)
        config, kind = (getattr(module, f"Async{name}{each}") for each in ("Config", "Trainer"))
        common = {
            "output_dir": str(tmp_path), "max_steps": 4, "learning_rate": 0.02, "bf16": False,
            "temperature": TEMPERATURE, "max_completion_length": 6, "token_budget": 128,
            "max_staleness": 1, "max_concurrent_rollouts": 4, "report_to": "none",
            "save_strategy": "no", "disable_tqdm": True, "use_cpu": True,
            "gradient_checkpointing": False,
        }  # fmt: skip
        if name == "GRPO":
            common["num_generations"], extras = 2, {"reward_funcs": reward, **dict(extras)}
        trainer = with_sidecar(kind, server, verify_every=2)(
            model=model or tiny.trained().model, args=config(**common | settings),
            train_dataset=datasets.Dataset.from_dict({"prompt": CHATS}), processing_class=tokenizer,
            **dict(extras),
        )  # fmt: skip
        worker = trainer.rollout_worker
        worker._mp_ctx = SimpleNamespace(Process=WorkerThread)
        for queue in (worker.rollout_buffer, worker.metrics_queue):
            queue.cancel_join_thread()  # or what is left in it would keep pytest from ending
        return trainer

    return make


class Versions(transformers.TrainerCallback):
    """Keeps a plain copy of the model at each sync, and each sample that the server makes."""

    def __init__(self, trainer, server, plain):
        self.oracles, self.samples = {}, []
        self._trainer, self._plain, call = trainer, plain, server.service.call
        trainer.add_callback(self)

        async def noting(given):
            result = await call(given)
            if isinstance(result, dict) and result.get("output_ids"):
                self.samples.append((given.lora_path, result))
            return result

        server.service.call = noting

    def on_step_end(self, *_, **__):
        model, plain = self._trainer.model, copy.deepcopy(self._plain)
        if isinstance(model, peft.PeftModel):
            plain = peft.get_peft_model(plain, model.peft_config["default"])
        plain.load_state_dict(model.state_dict())
        self.oracles[self._trainer.model_version] = Tiny(plain, None)

    on_train_begin = on_step_end

    def check(self, normalised=lambda rows: rows):
        """Holds each token to the version that its reply names. Returns those versions."""
        seen = set()
        for adapter, reply in self.samples:
            logprobs = torch.tensor([row[0] for row in reply["meta_info"]["output_token_logprobs"]])
            for span in reply["meta_info"]["weight_versions"]:
                seen.add(version := int(adapter.split("-v")[1] if adapter else span["version"]))
                rows = normalised(self.oracles[version].output_logprobs(reply, TEMPERATURE))
                gaps = (rows[range(len(rows)), reply["output_ids"]] - logprobs).abs()
                assert gaps[span["start"] : span["end"]].max() < 1e-4
        return seen


def top_five(rows):
    return rows.masked_fill(rows < rows.topk(5).values[:, -1:], -torch.inf).log_softmax(1)


@pytest.mark.parametrize("top_k", [0, 5])
def test_async_grpo_samples_each_token_from_a_version_of_the_trainer(
    build, serve_on_threads, tiny, top_k
):
    server = serve_on_threads(tiny)
    trainer = build("GRPO", server, top_k=top_k, num_sampler_logprobs=5)
    versions = Versions(trainer, server, tiny.model)
    trainer.train()
    assert len(versions.check(top_five) if top_k else versions.check()) > 1
    first = trainer.state.log_history[0]
    assert first["sampling/sampling_logp_difference/max"] < 1e-4
    assert (first["sampling/sampler_mass"] == pytest.approx(1, abs=1e-4)) == bool(top_k)
    assert not server.verify_weights(trainer.model) and not state_of(server)["is_paused"]
    with pytest.raises(sidecar.ConfigError, match="already"):
        use_sidecar(trainer, server)


@pytest.mark.parametrize("enable_lora", [False, True], ids=["in-the-weights", "as-adapters"])
def test_async_grpo_with_lora(build, serve_on_threads, tiny, enable_lora):
    server = serve_on_threads(tiny, enable_lora=enable_lora)
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"])
    if enable_lora:  # as an earlier run leaves it
        old = peft.get_peft_model(copy.deepcopy(tiny.model), copy.deepcopy(lora))
        server.load_lora_adapter_from_tensors(
            "trl-policy-v2", peft.get_peft_model_state_dict(old), lora.to_dict()
        )
    settings = {"vllm_server_base_url": server.url, "max_staleness": 2}
    trainer = build("GRPO", None, {"peft_config": lora}, **settings)
    versions = Versions(trainer, server, tiny.model)
    with trainer.rollout_engine:
        trainer.train()
    assert len(versions.check()) > 1
    adapters = [f"trl-policy-v{each}" for each in (3, 4, 5)] if enable_lora else []
    assert sorted(state_of(server)["lora_adapters"]) == adapters


def test_async_distillation_with_a_server_for_each_model(build, serve_on_threads, tiny, tinies):
    server, teacher = serve_on_threads(tiny), serve_on_threads(tinies("qwen3"))
    settings = {"teacher_server_urls": {"one": teacher.url}, "teacher_temperature": 2.0}
    trainer = build("Distillation", server, teacher_top_k=3, **settings)
    versions, call = Versions(trainer, server, tiny.model), server.service.call

    async def with_logprobs(given):  # which this trainer does not ask for
        if hasattr(given, "return_logprob"):
            given.return_logprob = True
        return await call(given)

    server.service.call, scored = with_logprobs, []
    put = trainer.rollout_queue.put_nowait
    trainer.rollout_queue.put_nowait = lambda sample: scored.append(sample) or put(sample)
    trainer.train()
    assert len(versions.check()) > 1 and scored
    for sample in scored:
        ids, mask = [*sample.input_ids], torch.tensor(sample.completion_mask).bool()
        top = (tinies("qwen3").logits(ids)[:-1][mask[1:]] / 2).log_softmax(1).topk(3)
        told = [
            row[:3] for row, kept in zip(sample.teacher_topk_logprobs, mask, strict=True) if kept
        ]
        assert (torch.stack([*map(torch.tensor, told)]) - top.values).abs().max() < 1e-4


def test_a_sync_that_does_not_arrive_ends_the_training(build, serve_on_threads, tiny, cpu_engine):
    with pytest.raises(sidecar.ConfigError, match="must be a Client"):
        build("GRPO", cpu_engine)
    server = serve_on_threads(tiny)
    trainer = build("GRPO", server)
    server.update_weights_from_model = lambda *_, **__: None
    with pytest.raises(sidecar.EngineStateError, match="other weights than the trainer's"):
        trainer.train()


def test_a_soft_cap_that_only_trl_would_apply_is_refused(build, serve_on_threads, tiny):
    config = tiny_vision_config("gemma3-images")
    config.text_config.final_logit_softcapping = 4.0
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with pytest.raises(sidecar.ConfigError, match="final_logit_softcapping"):
        build("GRPO", serve_on_threads(tiny), model=model)
