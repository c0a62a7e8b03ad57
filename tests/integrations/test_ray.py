"""The Ray example and verl's rollout, on a Ray of their own."""

import asyncio
import dataclasses
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

import sidecar
from tests.integrations.watched import make_tokenizer
from tests.internals import head_of
from tests.speculative.heads import Mtp, with_tensors
from tests.tiny import Tiny, make_tiny, random_prompt, with_adapter

ray = pytest.importorskip("ray")

pytestmark = pytest.mark.xdist_group("ray")

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def local_ray():
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(CHECKOUT),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    before = set(psutil.Process().children(recursive=True))
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even without a dashboard or reports, that process asks the clouds' metadata addresses.
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.node.Node.start_monitor"),
        tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder,
    ):
        ray.init(
            "local", num_cpus=2, num_gpus=0, include_dashboard=False, _temp_dir=folder,
            object_store_memory=80 * 2**20, _system_config={"enable_metrics_collection": False},
        )  # fmt: skip
        try:
            started = set(psutil.Process().children(recursive=True)) - before
            sockets = [each for process in started for each in process.net_connections()]
            hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
            assert {"127.0.0.1"} == {each.removeprefix("::ffff:") for each in hosts}
            yield
        finally:
            ray.shutdown()


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    tiny = make_tiny(tmp_path_factory.mktemp("policy"), "qwen3-tied")
    make_tokenizer(tiny.path).save_pretrained(tiny.path)
    return tiny


def test_the_example_keeps_its_engine_on_the_trainers_weights(
    local_ray, policy, monkeypatch, capsys
):
    # No reward is won, but at this rate the weight decay alone moves the logprobs far.
    arguments = ["--model", str(policy.path), "--steps", "2", "--learning-rate", "10"]
    monkeypatch.setattr(sys, "argv", ["ray_grpo", *arguments])
    runpy.run_path(str(CHECKOUT / "examples" / "ray_grpo.py"), run_name="__main__")
    gaps = re.findall(r"logprob gap (\S+)", capsys.readouterr().out)
    assert len(gaps) == 2
    assert max(map(float, gaps)) < 1e-4


@pytest.fixture
def verl_configs(policy, monkeypatch):
    pytest.importorskip("verl")
    from verl.workers.config import CheckpointEngineConfig, HFModelConfig, RolloutConfig

    import sidecar.integrations.verl  # noqa: F401

    monkeypatch.setenv("RANK", "0")
    config = RolloutConfig(
        name="sidecar", tensor_model_parallel_size=1, dtype="float32", prompt_length=20,
        response_length=8, max_num_seqs=8, ignore_eos=True,
        engine_kwargs={"sidecar": {"max_total_tokens": 1024}},
        checkpoint_engine=CheckpointEngineConfig(update_weights_bucket_megabytes=0),
    )  # fmt: skip
    return config, HFModelConfig(path=str(policy.path))


def test_verls_own_code_generates_sleeps_and_updates(local_ray, policy, verl_configs):
    from verl.workers import engine_workers
    from verl.workers.rollout.base import BaseRollout, get_rollout_class
    from verl.workers.rollout.llm_server import LLMServerClient
    from verl.workers.rollout.replica import get_rollout_replica_class

    config, model_config = verl_configs
    rollout = get_rollout_class("sidecar", "async")(
        config=config, model_config=model_config, device_mesh=None
    )
    replica = get_rollout_replica_class("sidecar")(0, config, model_config, gpus_per_node=1)
    assert isinstance(rollout, BaseRollout)

    @ray.remote
    class Worker:
        """The replica only asks where it is."""

    class OneServer(LLMServerClient):
        """Without the load balancer, which would take one more process."""

        async def _acquire_server(self, request_id, **_):
            return replica.server_address, replica.server_handle

        def _release_server(self, server_id, request_id=None):
            pass

    client = OneServer(SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=config)))

    async def assert_serves(tiny, step, length=20):
        prompt = random_prompt(length)
        params = {
            "temperature": 0.7,
            "top_p": 1.0,
            "top_k": -1,
            "repetition_penalty": 1.0,
            "logprobs": True,
        }
        output = await client.generate("a", prompt_ids=prompt, sampling_params=params)
        rows = [*zip(output.log_probs, output.token_ids, strict=True)]
        meta_info = {"output_token_logprobs": rows}
        tiny.assert_logprobs(
            {"prompt_ids": prompt, "output_ids": output.token_ids, "meta_info": meta_info}, 0.7
        )
        assert (len(rows), output.stop_reason) == (28 - length, "completed")
        assert output.extra_fields["global_steps"] == step

    def in_one_buffer(tiny):
        buffer = torch.empty(2**16)
        for name, tensor in tiny.model.state_dict().items():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)

    async def sync_as_a_worker(tiny, step):
        """verl's own method, on a stand-in for the worker's trainer and its GPU."""
        worker = mock.Mock(rollout=rollout, config=SimpleNamespace(rollout=config))
        worker.actor.engine.get_per_tensor_param.return_value = in_one_buffer(tiny), None
        on_a_gpu = dict.fromkeys(
            ["get_torch_device", "log_gpu_memory_usage", "set_expandable_segments"], mock.DEFAULT
        )
        with (
            mock.patch.multiple(engine_workers, **on_a_gpu),
            mock.patch("torch.distributed.barrier"),
        ):
            await engine_workers.ActorRolloutRefWorker.update_weights(worker, global_steps=step)

    async def as_they_arrive(pairs):
        for pair in pairs:
            yield pair

    async def train():
        await replica.init_hybrid(SimpleNamespace(workers=[Worker.remote()]))
        await assert_serves(policy, None)
        url, key = await replica.server_handle.connection.remote()
        with pytest.raises(sidecar.SidecarError, match="api_key"):
            sidecar.Client(url).flush_cache()

        # An abort that verl did not ask for.
        outsider = sidecar.Client(url, api_key=key)
        outsider.pause_generation("retract")
        sampling = asyncio.ensure_future(assert_serves(policy, None))
        while not outsider.abort_request(abort_all=True):
            await asyncio.sleep(0.02)
        outsider.continue_generation()
        await sampling

        await replica.sleep()
        with pytest.raises(sidecar.EngineStateError, match="released"):
            await assert_serves(policy, None)
        await sync_as_a_worker(policy.trained(1), 5)
        await assert_serves(policy.trained(1), 5, length=23)

        # As the checkpoint engine's manager does for a rollout on GPUs of its own.
        await replica.abort_all_requests(reject_request=True)
        rejected = await client.generate("b", prompt_ids=[1], sampling_params={})
        assert (rejected.token_ids, rejected.stop_reason) == ([], "aborted")
        await replica.release_kv_cache()
        broken = iter([("nothing", torch.ones(1)), *in_one_buffer(policy)])
        with pytest.raises(sidecar.WeightUpdateError, match="unknown tensor"):
            await rollout.update_weights(broken, global_steps=6)
        assert not list(broken)
        await rollout.update_weights(
            as_they_arrive(in_one_buffer(policy.trained(2))), global_steps=7
        )
        await replica.resume_kv_cache()
        await replica.resume_generation()
        await assert_serves(policy.trained(2), 7)

    asyncio.run(train())


def test_other_ranks_only_join_the_gathers_and_unsupported_settings_are_named(
    verl_configs, monkeypatch
):
    from sidecar.integrations.verl import SidecarRollout

    config, model_config = verl_configs
    monkeypatch.setenv("RANK", "3")
    rollout = SidecarRollout(
        dataclasses.replace(config, tensor_model_parallel_size=2), model_config, None
    )
    assert (rollout.replica_rank, rollout.is_leader_rank) == (1, False)
    asyncio.run(rollout.update_weights(pairs := iter([("a", torch.ones(1))])))
    assert not list(pairs)
    with pytest.raises(sidecar.ConfigError, match="data_parallel_size"):
        SidecarRollout(dataclasses.replace(config, data_parallel_size=2), model_config, None)
    with pytest.raises(sidecar.ConfigError, match="lora.merge"):
        SidecarRollout(config, dataclasses.replace(model_config, lora={"rank": 8}), None)


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        ([], "bfloat16"),
        (["actor_rollout_ref.rollout.dtype=float16"], "float32"),
        (["+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32"], "float32"),
        (["actor_rollout_ref.model.lora.merge=True"], "float32"),
    ],
)
def test_the_trainers_dtype_comes_from_verls_own_config(verl_configs, overrides, dtype):
    import hydra
    import verl

    from sidecar.integrations.verl.settings import trainer_dtype

    folder = Path(verl.__file__).parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    section = config.actor_rollout_ref
    assert trainer_dtype(section.model, section.rollout.dtype) == dtype


def test_the_mtp_layer_drafts_and_follows_the_actor(
    tinies, verl_configs, serve_on_threads, tmp_path
):
    from verl.workers.config import HFModelConfig, MtpConfig

    from sidecar.integrations.verl import SidecarRollout
    from sidecar.integrations.verl.server import Server
    from sidecar.integrations.verl.settings import server_arguments

    bare = tinies("glm4-moe")
    first, sent = (Mtp("glm4-moe", tmp_path / str(x), x).published(bare.model) for x in (1, 2))
    make_tokenizer(path := with_tensors(bare, first, tmp_path / "m").path).save_pretrained(path)
    mtp = MtpConfig(enable=True, enable_rollout=True, speculative_num_steps=2)
    config = dataclasses.replace(verl_configs[0], mtp=mtp)
    model_config = HFModelConfig(path=str(path), mtp=mtp)
    arguments = server_arguments(config, model_config, 0, True, disable_adaptive_speculation=True)
    rollout, server = SidecarRollout(config, model_config, None), Server(config, False, None)
    engine = rollout._client = server._engine = serve_on_threads(
        arguments.pop("model_path"), **arguments
    )
    server._context_length = 64

    async def step():
        await server.sleep()
        await rollout.resume(["weights"])
        await rollout.update_weights(iter((bare.model.state_dict() | sent).items()))
        await rollout.resume(["kv_cache"])
        return await server.generate([5], {"temperature": 9, "max_tokens": 24}, "a")

    fields = asyncio.run(step()).extra_fields
    steps, drafted = fields["spec_num_verify_steps"], fields["spec_num_draft_tokens"]
    assert 0 < fields["spec_num_accepted_tokens"] <= drafted and steps < drafted <= 2 * steps
    held = head_of(engine).store.tensors["mtp.fc.weight"]
    assert torch.equal(held, next(x for name, x in sent.items() if "eh_proj" in name))
    with pytest.raises(sidecar.ConfigError, match="NEXTN needs an MTP layer"):
        sidecar.Engine(bare.path, **arguments)


def test_an_adapter_is_served_unmerged(policy, verl_configs, serve_on_threads):
    import peft
    from verl.utils.fsdp_utils import collect_lora_params, replace_lora_wrapper

    from sidecar.integrations.verl import SidecarRollout
    from sidecar.integrations.verl.server import Server
    from sidecar.integrations.verl.settings import ADAPTER, server_arguments

    config, model_config = verl_configs
    model_config = dataclasses.replace(model_config, lora_rank=4)
    arguments = server_arguments(config, model_config, 0, is_synced=True)
    rollout, server = SidecarRollout(config, model_config, None), Server(config, False, ADAPTER)
    engine = serve_on_threads(arguments.pop("model_path"), **arguments)
    rollout._client = server._engine = engine
    server._context_length = 64
    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    model, prompt = with_adapter(policy.trained().model, lora), random_prompt(20)
    lora = model.peft_config["default"]

    async def send(step, base_sync_done):
        tensors = collect_lora_params(model, False, base_sync_done)
        if not base_sync_done:
            tensors = {replace_lora_wrapper(name, lora): each for name, each in tensors.items()}
        await rollout.update_weights(
            iter(tensors.items()), peft_config=lora.to_dict(), base_sync_done=base_sync_done,
            global_steps=step,
        )  # fmt: skip

    async def train():
        await send(0, base_sync_done=False)
        for step in range(2):
            await server.sleep()
            for parameter in model.parameters():
                parameter.data += 0.01 * parameter.requires_grad
            await rollout.resume(["weights"])
            await send(step, base_sync_done=True)
            await rollout.resume(["kv_cache"])
            output = await server.generate(prompt, {"logprobs": True}, "a")
            rows = [*zip(output.log_probs, output.token_ids, strict=True)]
            reply = {"prompt_ids": prompt, "output_ids": output.token_ids}
            Tiny(model, None).assert_logprobs(
                reply | {"meta_info": {"output_token_logprobs": rows}}
            )
            assert output.extra_fields["global_steps"] == step

    asyncio.run(train())


@pytest.mark.parametrize(("loss", "width"), [("k3", 1), ("forward_kl_topk", 5)])
def test_verls_own_code_asks_a_teacher(policy, verl_configs, serve_on_threads, loss, width):
    import hydra
    import verl
    from verl.experimental.teacher_loop.teacher_manager import AsyncTeacherLLMServerManager
    from verl.workers.rollout.llm_server import LLMServerClient

    from sidecar.integrations.verl.server import Server
    from sidecar.integrations.verl.settings import check_supported, server_arguments

    teacher = "distillation.teacher_models.teacher_model"
    overrides = [
        "distillation.enabled=True", "distillation.nnodes=1", "distillation.n_gpus_per_node=1",
        f"distillation.distillation_loss.loss_mode={loss}", "distillation.distillation_loss.topk=5",
        f"{teacher}.model_path={policy.path}", f"{teacher}.inference.name=sidecar",
        f"{teacher}.inference.tensor_model_parallel_size=1", f"{teacher}.inference.dtype=float32",
        "actor_rollout_ref.rollout.name=sidecar",
    ]  # fmt: skip
    with hydra.initialize_config_dir(f"{verl.__path__[0]}/trainer/config", version_base=None):
        whole = hydra.compose("ppo_trainer", overrides)

    class OneServer(LLMServerClient):
        async def _acquire_server(self, request_id, **_):
            return "", SimpleNamespace(generate=SimpleNamespace(remote=server.generate))

        def _release_server(self, server_id, request_id=None):
            pass

    manager = AsyncTeacherLLMServerManager(whole, {"default": OneServer(whole)})
    config = manager.teacher_model_configs["default"].inference
    check_supported(config, verl_configs[1])
    arguments = server_arguments(config, verl_configs[1], 0, is_synced=False)
    server = Server(config, False, None)
    server._engine = serve_on_threads(arguments.pop("model_path"), **arguments)
    server._context_length, sequence = 64, random_prompt(40)
    exact = policy.logits(sequence).log_softmax(1)[:-1].float()
    for _ in ("fresh", "with the sequence cached"):
        ids, logprobs = asyncio.run(manager.compute_teacher_logprobs_single(sequence))
        wanted = exact.topk(width).indices if width > 1 else torch.tensor(sequence)[1:, None]
        assert ids[:-1].tolist() == wanted.tolist()
        torch.testing.assert_close(logprobs[:-1], exact.gather(1, wanted), atol=1e-4, rtol=0)
