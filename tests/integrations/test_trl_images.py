"""TRL's real trainers on prompts with images."""

import copy

import pytest
import torch
import transformers

import sidecar
from sidecar.integrations.trl import make_rollout_func, use_sidecar
from sidecar.integrations.trl.exact_pass import SCORE
from tests.integrations.watched import CHATS, KINDS, SMALL, TEMPERATURE, make_trainer
from tests.server.threaded import ThreadedServer
from tests.tiny_vision import IMAGE, TinyVision, make_tiny_vision, random_image, tiny_vision_config
from tests.training.answers import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory|rollout_func)")

IMAGES = [random_image(24 + 8 * seed, 32, seed) for seed in range(len(CHATS))]


@pytest.fixture(scope="module", params=["llava", "qwen2_5_vl", "qwen3_5"])
def seer(request, tmp_path_factory):
    if request.param != "llava":
        pytest.importorskip("torchvision")  # for the processor, which TRL needs whole
    return make_tiny_vision(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def new_trainer(seer, tmp_path):
    def make(kind, columns, **options):
        processor = transformers.AutoProcessor.from_pretrained(
            seer.path, pad_token="<tool>", padding_side="left"
        )
        options = {"prompts": CHATS, "columns": columns, "max_steps": 2} | options
        return make_trainer(kind, seer.trained().model, processor, tmp_path, **options)

    return make


def train_on_policy(trainer, engine, seer):
    """Return the number of images in each prompt."""
    generate, counts = engine.generate, []

    def checked_generate(*arguments, image_data, **options):
        replies = generate(*arguments, image_data=image_data, **options)
        for reply, images in zip(replies, image_data, strict=True):
            judge = TinyVision(trainer.model, seer.path).seeing(images or ())
            judge.assert_logprobs(reply, TEMPERATURE)
            counts.append(len(images or ()))
        return replies

    engine.generate = checked_generate
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    after = trainer.model.state_dict()
    assert any("vis" in name and not torch.equal(before[name], after[name]) for name in after)
    for logs in trainer.state.log_history[:2]:
        assert 0 < logs["sidecar/logprob_gap"] < 1e-4
        if type(trainer).__name__ == "GRPOTrainer":
            assert 0 < logs["sampling/sampling_logp_difference/max"] < 1e-4
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_every_rollout_sees_its_image(new_trainer, seer, kind):
    trainer = new_trainer(kind, {"image": IMAGES})
    with use_sidecar(trainer, verify_every=1, **SMALL) as engine:
        assert {*train_on_policy(trainer, engine, seer)} == {1}


def test_a_model_that_sees_trains_on_the_engines_pass_if_its_data_is_text(new_trainer):
    moves = []
    for exact in (True, False):
        trainer = new_trainer("grpo", {}, optim="sgd", max_steps=1)
        before = copy.deepcopy(trainer.model.state_dict())
        with use_sidecar(trainer, exact=exact, **SMALL):
            assert (SCORE in vars(trainer)) == exact
            trainer.train()
        moves.append({k: x - before[k] for k, x in trainer.model.state_dict().items()})
    assert_same_gradients(*moves, 2e-3)
    assert any(each.any() for each in moves[0].values())


def test_several_images_or_none_through_a_rollout_func_and_a_server(new_trainer, seer):
    columns = {"images": [IMAGES[index : index + index % 3] for index in range(len(CHATS))]}
    with ThreadedServer(seer.path, device="cpu", enable_multimodal=True, **SMALL) as server:
        extras = {"rollout_func": make_rollout_func(server)}
        trainer = new_trainer("grpo", columns, extras=extras, per_device_train_batch_size=8)
        assert {*train_on_policy(trainer, server, seer)} == {0, 1, 2}


def test_online_dpo_gets_the_inputs_that_its_own_generation_would_give(new_trainer):
    trainer = new_trainer("online-dpo", {"image": IMAGES}, generation_kwargs={"top_k": 1})
    prompts = [
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        for text in ("What?", "And what is this?")
    ]
    expected = trainer._generate(trainer.model, prompts, IMAGES[:2])
    with use_sidecar(trainer, **SMALL):
        batch = trainer._generate(trainer.model, prompts, IMAGES[:2])
    assert (batch[0] == IMAGE).any() and not batch[1].all()
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_a_soft_cap_that_only_trl_would_apply_is_refused(tiny, tmp_path):
    config = tiny_vision_config("gemma3-images")
    config.text_config.final_logit_softcapping = 4.0
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.path, pad_token="<tool>")
    with pytest.raises(sidecar.ConfigError, match="final_logit_softcapping"):
        use_sidecar(make_trainer("grpo", model, tokenizer, tmp_path), **SMALL)
