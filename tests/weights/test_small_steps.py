"""However small a step is, and however it is sent, a bf16 engine moves as its trainer does."""

import copy
import io
import pickle
from contextlib import ExitStack, nullcontext
from functools import partial

import peft
import pytest
import torch
import transformers

import sidecar
from tests.server.threaded import ThreadedServer
from tests.small_steps import (
    assert_moved_alike,
    engine_logprob,
    in_bf16,
    make_published,
    mean_logprob,
    step,
    with_new_adapter,
)
from tests.tiny import make_tiny
from tests.weights.senders import flattened

MATRIX, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return make_published(tmp_path_factory.mktemp("published"))


@pytest.fixture
def model(published, device):
    return copy.deepcopy(published.model).to(device)


@pytest.fixture
def autocast(device):
    return partial(torch.autocast, device, torch.bfloat16)


@pytest.fixture
def serve(published, device):
    def start(kind=sidecar.Engine, **arguments):
        arguments = {"device": device, "dtype": "bfloat16", "max_total_tokens": 1024} | arguments
        return engines.enter_context(kind(published.path, max_running_requests=4, **arguments))

    with ExitStack() as engines:
        yield start


@pytest.fixture(params=["in-process", "http"])
def connect(request, serve, device):
    if request.param == "in-process":
        return serve
    # A process cannot open its own CUDA IPC handles.
    return partial(serve, sidecar.Runtime if device == "cuda" else ThreadedServer)


@pytest.mark.parametrize(
    ("trainer", "learning_rate"),
    [("fp32", 1e-6), ("fp32", 2e-5), ("autocast", 1e-5), ("lora", 2e-6), ("bf16-lora", 5e-6),
     ("autocast-lora", 5e-6)],
)  # fmt: skip
def test_a_handover_finds_out_how_the_trainer_computes(
    connect, model, autocast, trainer, learning_rate
):
    engine = connect()
    model = in_bf16(model) if "bf16" in trainer else model
    model = with_new_adapter(model) if "lora" in trainer else model
    before = engine_logprob(engine)
    with engine.handover(model):
        move = step(model, learning_rate, autocast if "autocast" in trainer else nullcontext)
    assert_moved_alike(engine_logprob(engine) - before, move)
    assert engine.verify_weights(model) == []


def from_disk(engine, model, folder):
    model.save_pretrained(folder)
    engine.update_weights_from_disk(folder)


BARE_WAYS = {
    "dict": lambda engine, model, _: engine.update_weights_from_tensor(model.state_dict()),
    "iterator": lambda engine, model, _: engine.update_weights_from_tensor(
        model.named_parameters()
    ),
    "bucket": lambda engine, model, _: engine.update_weights_from_tensor(
        flattened(model.state_dict()), "flattened_bucket"
    ),
    "disk": from_disk,
}


@pytest.mark.parametrize("trainer_dtype", ["float32", "autocast"])
def test_bare_tensors_follow_trainer_dtype(
    connect, published, model, autocast, tmp_path, trainer_dtype
):
    engine = connect(trainer_dtype=trainer_dtype)
    before = engine_logprob(engine)
    move = step(model, 1e-6) if trainer_dtype == "float32" else step(model, 1e-5, autocast)
    for send in BARE_WAYS.values():
        send(engine, model, tmp_path)
        assert_moved_alike(engine_logprob(engine) - before, move)
        engine.update_weights_from_disk(published.path)


def test_bare_fp32_tensors_are_refused_once_rounding_would_change_them(connect, model, tmp_path):
    engine = connect()
    for send in BARE_WAYS.values():
        send(engine, model, tmp_path)
    before = engine_logprob(engine)
    step(model, 1e-6)
    both_choices = 'trainer_dtype="float32".*trainer_dtype="bfloat16".*unchanged'
    for send in BARE_WAYS.values():
        with pytest.raises(sidecar.WeightUpdateError, match=both_choices):
            send(engine, model, tmp_path)
    engine.flush_cache()
    assert engine_logprob(engine) == before
    engine.update_weights_from_tensor({n: t.bfloat16() for n, t in model.state_dict().items()})


def test_an_fp32_checkpoint_keeps_its_steps_at_the_start(start, published, model, tmp_path):
    arguments = {"dtype": "bfloat16", "trainer_dtype": "float32", "skip_tokenizer_init": True}
    move = step(model, 1e-6)
    model.save_pretrained(tmp_path)
    first, resumed = (start(path, **arguments) for path in (published.path, tmp_path))
    assert_moved_alike(engine_logprob(resumed) - engine_logprob(first), move)
    assert resumed.verify_weights(model) == []


def held(engine, name):
    return torch.tensor(engine.get_weights_by_name(name, 2000))


def is_nearest(engine, model, name=MATRIX):
    return torch.equal(held(engine, name), model.get_parameter(name).cpu().bfloat16().float())


def test_the_same_weights_give_the_same_bits_fused_or_not(serve, model):
    step(model, 2e-5)
    first, second = serve(), serve(ThreadedServer, trainer_dtype="float32")
    first.update_weights_from_model(model)
    tensors, block = {n: t.cpu() for n, t in model.state_dict().items()}, "model.layers.0.mlp"
    parts = [tensors.pop(f"{block}.{part}_proj.weight") for part in ("gate", "up")]
    second.update_weights_from_tensor(tensors | {f"{block}.gate_up_proj.weight": torch.cat(parts)})
    assert torch.equal(held(first, MATRIX), held(second, MATRIX)) and not is_nearest(first, model)


def test_accelerates_autocast_is_known_before_any_pass(serve, model, device):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    step(model, 2e-5)  # as in a run that is resumed
    engine = serve()
    AcceleratorState._reset_state(True)
    try:
        model = Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare(model)
    finally:
        AcceleratorState._reset_state(True)
    engine.update_weights_from_model(model)
    assert is_nearest(engine, model) and is_nearest(engine, model, "lm_head.weight")
    assert not is_nearest(engine, model, "model.embed_tokens.weight")  # autocast leaves it in fp32
    step(model, 2e-5)


def test_an_fp32_engine_gets_the_weights_that_autocast_computes_with(serve, model, autocast):
    engine = serve(dtype="float32")
    with engine.handover(model):
        step(model, 2e-5, autocast)
    assert is_nearest(engine, model)
    assert torch.equal(held(engine, NORM), model.get_parameter(NORM).cpu())


def test_a_sync_before_any_pass_is_never_silently_wrong(serve, model, autocast):
    engine, untrained = serve(), copy.deepcopy(model)
    engine.update_weights_from_model(untrained)  # on the grid, so nothing rests on a guess
    step(untrained, 2e-5, autocast)
    engine.update_weights_from_model(untrained)
    assert is_nearest(engine, untrained)

    step(model, 2e-5, autocast)
    told, scoped = copy.deepcopy(model), copy.deepcopy(model)
    engine.update_weights_from_model(model)
    with pytest.raises(sidecar.WeightUpdateError, match='trainer_dtype="autocast"'):
        mean_logprob(model, autocast)
    engine.update_weights_from_model(model)
    assert is_nearest(engine, model)

    for each, scope, arguments in [
        (scoped, autocast, {}),
        (told, nullcontext, {"dtype": "auto", "trainer_dtype": "autocast"}),
    ]:
        engine = serve(**arguments)
        with scope():
            engine.update_weights_from_model(each)
        assert is_nearest(engine, each)
        mean_logprob(each, autocast)


def test_passes_without_gradients_or_beside_the_step_do_not_mislead(serve, model, autocast):
    engine = serve()
    with engine.handover(model):
        step(model, 2e-5, autocast)
        mean_logprob(model)
    assert is_nearest(engine, model)
    with engine.handover(model):
        step(model, 2e-5)
        with torch.no_grad():
            mean_logprob(model, autocast)
    assert not is_nearest(engine, model)


def test_a_compiled_step_is_seen_or_refused(serve, model, autocast):
    engine, earlier = serve(), copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for _ in range(2):
        with engine.handover(compiled):
            step(compiled, 2e-5, autocast)
        assert is_nearest(engine, model)

    engine.update_weights_from_model(earlier)
    for module in earlier.modules():  # as code that was compiled before they came leaves them out
        module._call_impl = module.forward
    step(earlier, 2e-5, autocast)
    with pytest.raises(sidecar.WeightUpdateError, match="hooks do not see.*trainer_dtype"):
        engine.update_weights_from_model(earlier)


def test_a_watched_model_is_pickled_without_sidecar(serve, model):
    serve().update_weights_from_model(model)
    torch.save(model._forward_pre_hooks, saved := io.BytesIO())
    assert model._forward_pre_hooks and b"sidecar" not in saved.getvalue()
    model._forward_pre_hooks = pickle.loads(pickle.dumps(model._forward_pre_hooks))
    step(model, 1e-6)


def test_a_16_bit_trainer_needs_an_engine_in_its_dtype(start_on_cpu, tiny):
    with pytest.raises(sidecar.ConfigError, match="trainer_dtype='bfloat16'.*dtype='float32'"):
        start_on_cpu(tiny, dtype="float32", trainer_dtype="bfloat16")


def test_a_saved_adapter_is_merged_without_loss_and_only_once(connect, published, model, tmp_path):
    engine, model = connect(enable_lora=True), with_new_adapter(model)
    before, move = engine_logprob(engine), step(model, 2e-6)
    model.peft_config["default"].base_model_name_or_path = str(published.path)
    model.save_pretrained(tmp_path)
    engine.update_weights_from_disk(tmp_path)
    assert_moved_alike(engine_logprob(engine) - before, move)
    with pytest.raises(sidecar.WeightUpdateError, match="on top of it"):
        engine.load_lora_adapter("again", tmp_path)
    with pytest.raises(sidecar.ConfigError, match="on top of it"):
        sidecar.Engine(tmp_path, lora_paths=[str(tmp_path)], skip_tokenizer_init=True, device="cpu")


@pytest.mark.parametrize("trainer", ["fp32", "bf16"])
def test_an_adapter_that_is_loaded_by_name(connect, model, trainer):
    engine = connect(enable_lora=True, trainer_dtype="float32" if trainer == "fp32" else None)
    model = with_new_adapter(in_bf16(model) if trainer == "bf16" else model)
    before, move = engine_logprob(engine), step(model, 5e-6)
    tensors, config = peft.get_peft_model_state_dict(model), model.peft_config["default"].to_dict()
    engine.load_lora_adapter_from_tensors("policy", tensors, config)
    assert_moved_alike(engine_logprob(engine, lora_path="policy") - before, move)


def test_an_fp32_engine_follows_a_16_bit_adapter_and_then_loads_others(serve, published, model):
    engine, model = (
        serve(dtype="float32", enable_lora=True, lora_target_modules=["o_proj"]),
        with_new_adapter(model),
    )
    trainer = in_bf16(copy.deepcopy(model))
    engine.update_weights_from_model(trainer)
    before = engine_logprob(engine)
    with engine.handover(trainer):
        move = step(trainer, 5e-6)
    assert_moved_alike(engine_logprob(engine) - before, move)

    engine.update_weights_from_model(published.model)
    step(model, 5e-6)
    tensors, config = peft.get_peft_model_state_dict(model), model.peft_config["default"].to_dict()
    engine.load_lora_adapter_from_tensors("policy", tensors, config)
    exact = mean_logprob(model).item()
    assert engine_logprob(engine, lora_path="policy") == pytest.approx(exact, abs=1e-5)


def test_copies_of_the_trainers_model_must_say_how_it_computes(serve, model, autocast):
    engine = serve()
    step(model, 2e-5, autocast)
    for _ in range(2):
        engine.update_weights_from_model(copy.deepcopy(model))
    step(model, 2e-5, autocast)
    assert engine.verify_weights(copy.deepcopy(model))
    with pytest.raises(sidecar.WeightUpdateError, match="a copy.*trainer_dtype.*unchanged"):
        engine.update_weights_from_model(copy.deepcopy(model))


def test_a_wrapper_does_not_vouch_for_compiled_code_within(serve, model, autocast):
    class Wrapper(torch.nn.Module):
        def forward(self, ids, **options):
            with autocast():
                return self.policy(ids, **options)

    engine, wrapper = serve(), Wrapper()
    wrapper.policy = model
    engine.update_weights_from_model(wrapper)
    for module in model.modules():
        module._call_impl = module.forward
    step(wrapper, 2e-5)
    with pytest.raises(sidecar.WeightUpdateError, match="hooks do not see"):
        engine.update_weights_from_model(wrapper)


def test_experts_stay_in_fp32_under_autocast(start, tmp_path, device, autocast):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    make_tiny(
        tmp_path, "qwen3-moe", initializer_range=0.02, **sizes
    ).model.bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).to(
        device
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." in name)
    engine = start(tmp_path, dtype="bfloat16", skip_tokenizer_init=True)
    before = engine_logprob(engine)
    with engine.handover(model):
        move = step(model, 1e-5, autocast)
    assert_moved_alike(engine_logprob(engine) - before, move)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_adapter_that_was_saved_in_bf16_keeps_its_steps(serve, model, autocast, is_loaded):
    engine, model = serve(enable_lora=is_loaded), with_new_adapter(in_bf16(model))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (0.01 * torch.randn_like(parameter)).bfloat16().float()

    def synced_logprob():
        if not is_loaded:
            engine.update_weights_from_model(model)
            return engine_logprob(engine)
        config = model.peft_config["default"].to_dict()
        engine.load_lora_adapter_from_tensors("a", peft.get_peft_model_state_dict(model), config)
        return engine_logprob(engine, lora_path="a")

    before, move = synced_logprob(), step(model, 3e-6)
    assert_moved_alike(synced_logprob() - before, move)
    resumed = copy.deepcopy(model)
    serve().update_weights_from_model(resumed)
    mean_logprob(resumed, autocast)
