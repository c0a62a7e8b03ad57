"""Images and videos through the engine, held to transformers' whole forward pass."""

import base64
import functools

import numpy as np
import pytest
import transformers

import sidecar
from sidecar.models.vision import VisionTower
from tests.tiny import GREEDY, assert_idle, random_prompt
from tests.tiny_vision import FIRST, IMAGE, SECOND, as_png, make_tiny_vision, random_image


@pytest.fixture(scope="module")
def seers(tmp_path_factory):
    return functools.cache(lambda family: make_tiny_vision(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def seer(seers):
    return seers("qwen2_5_vl")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_the_same_ids_with_another_image_share_only_what_comes_before_it(start, seers, family):
    engine = start(seer := seers(family), enable_multimodal=True)
    prompt = random_prompt(35) + seer.prompt_with([FIRST]) + random_prompt(40)
    forms = [FIRST, as_png(SECOND), as_png(FIRST), base64.b64encode(as_png(SECOND)).decode()]
    cached = []
    for image, given in zip([FIRST, SECOND] * 2, forms, strict=True):
        reply = engine.generate(None, GREEDY, prompt, image_data=given, return_logprob=True)
        seer.seeing([image]).assert_greedy(reply)
        cached.append(reply["meta_info"]["cached_tokens"])
    whole = (len(reply["prompt_ids"]) - 1) // 16 * 16
    assert cached == [
        0,
        0 if family == "qwen3_5" else 32,
        whole,
        whole,
    ]  # no state stands there yet

    engine.flush_cache()
    replies = engine.generate(
        None, GREEDY, [prompt] * 2, image_data=[FIRST, SECOND], return_logprob=True
    )
    for image, reply in zip([FIRST, SECOND], replies, strict=True):
        seer.seeing([image]).assert_greedy(reply)
    assert_idle(engine)


@pytest.mark.in_process
def test_a_group_encodes_its_image_once_even_in_chunks(start, seer, monkeypatch):
    encoded, encode = [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda *given: encoded.append(1) or encode(*given))
    engine, prompt = start(seer, chunked_prefill_size=4), seer.prompt_with([FIRST])
    copies = [FIRST.copy() for _ in range(3)]
    replies = engine.generate(
        None, GREEDY | {"n": 2}, [prompt] * 3, image_data=copies, return_logprob=True
    )
    assert len(replies[0]["prompt_ids"]) > len(prompt) + 4 and len(encoded) == 1
    for reply in replies:
        seer.seeing([FIRST]).assert_greedy(reply)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "llava"])
def test_text_a_second_turn_and_reference_logprobs(start, seers, family):
    seer = seers(family)
    engine, judge = start(seer), seer.seeing([FIRST])
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    text = engine.get_tokenizer().apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    params = GREEDY | {"logit_bias": {259: -100, 260: -100}}
    reply = engine.generate(text, params, image_data=FIRST, return_logprob=True)
    judge.assert_logprobs(reply)

    ids, start = reply["prompt_ids"] + reply["output_ids"], len(reply["prompt_ids"])
    sampled = [row[0] for row in reply["meta_info"]["output_token_logprobs"]]
    assert engine.logprobs(ids, start, image_data=FIRST) == pytest.approx(sampled, abs=1e-4)
    with pytest.raises(sidecar.RequestError, match="placeholders expanded"):
        engine.logprobs(seer.prompt_with([FIRST]), image_data=FIRST)
    second = engine.generate(None, GREEDY, ids + [5, 6], image_data=[FIRST], return_logprob=True)
    judge.assert_greedy(second)
    assert second["meta_info"]["cached_tokens"] == (len(ids) - 1) // 16 * 16 or len(ids) % 16 == 0


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "llava_onevision"])
def test_a_video_beside_an_image(start, seers, family):
    pytest.importorskip("torchvision")
    seer, frames = seers(family), [random_image(24, 16, seed) for seed in range(6)]
    prompt = seer.prompt_with([FIRST], [frames])
    engine = start(seer, chunked_prefill_size=16)
    reply = engine.generate(
        None, GREEDY, prompt, image_data=FIRST, video_data=[frames], return_logprob=True
    )
    seer.seeing([FIRST], [frames]).assert_greedy(reply)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_video_with_timestamps(start, seers, family):
    pytest.importorskip("torchvision")
    seer, frames = seers(family), [random_image(24, 16, seed) for seed in range(5)]
    processor = transformers.AutoProcessor.from_pretrained(seer.path)
    text = processor.decode(short := seer.prompt_with([FIRST], [frames]))
    (ids,) = processor(text=[text], images=[[FIRST]], videos=[np.stack(frames)])["input_ids"]
    engine = start(seer, chunked_prefill_size=16, enable_multimodal=True)
    media = {"image_data": FIRST, "video_data": [frames]}
    reply = engine.generate(None, GREEDY, ids, return_logprob=True, **media)
    seer.seeing([FIRST], [frames]).assert_greedy(reply)
    with pytest.raises(sidecar.RequestError, match="pass the ids of the model's processor"):
        engine.generate(None, GREEDY, short, **media)


def test_a_path_is_read_by_the_caller(start_on_cpu, seer, tmp_path):
    FIRST.save(tmp_path / "first.png")
    reply = start_on_cpu(seer).generate(
        None,
        GREEDY,
        seer.prompt_with([FIRST]),
        image_data=tmp_path / "first.png",
        return_logprob=True,
    )
    seer.seeing([FIRST]).assert_greedy(reply)


def test_images_that_do_not_fit_are_refused(start_on_cpu, cpu_engine, seer):
    engine, prompt = start_on_cpu(seer), seer.prompt_with([FIRST])
    session = {"id": engine.open_session()}
    for arguments, cause in [
        ({"image_data": [FIRST, SECOND]}, "placeholder"),
        ({"image_data": b"no image"}, "image"),
        ({"image_data": "https://example.invalid/a.png"}, "URL"),
        ({"image_data": FIRST, "session_params": session}, "do not go with session_params"),
    ]:
        with pytest.raises(sidecar.RequestError, match=cause):
            engine.generate(None, GREEDY, prompt, **arguments)
    with pytest.raises(sidecar.RequestError, match="no image_data"):
        engine.generate(None, GREEDY, prompt)
    drawn = engine.generate(None, GREEDY | {"logit_bias": {IMAGE: 99}}, [5])["output_ids"]
    assert IMAGE in drawn and engine.generate(None, GREEDY, [5, *drawn, 6])["output_ids"]
    with pytest.raises(sidecar.RequestError, match="no image_data or video_data for llama"):
        cpu_engine.generate("a", GREEDY, image_data=FIRST)
    assert len(cpu_engine.generate(["a", "b"], GREEDY, image_data=[None, []])) == 2
