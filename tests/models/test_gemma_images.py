"""Gemma's images, whose tokens see each other in both directions, held to transformers."""

import functools
import json
import random
import shutil

import pytest
import transformers

import sidecar
from tests.tiny import GREEDY, assert_idle, random_prompt
from tests.tiny_vision import (
    CONFIGS,
    FIRST,
    IMAGE,
    SECOND,
    VISION_END,
    VISION_START,
    make_tiny_vision,
    random_image,
)

BOTH = pytest.mark.parametrize("family", ["gemma3-images", "gemma4-images"])
TALL = random_image(9, 50, seed=2)


@pytest.fixture(scope="module")
def seers(tmp_path_factory):
    return functools.cache(lambda family: make_tiny_vision(tmp_path_factory.mktemp(family), family))


def check(engine, seer, prompt, images, **params):
    replies = engine.generate(
        None, GREEDY | params, [prompt], image_data=[images], return_logprob=True
    )
    for reply in replies:
        seer.seeing(images).assert_greedy(reply)
    return replies[0]


@BOTH
def test_chunks_hits_and_a_second_turn(start, seers, family):
    engine = start(seer := seers(family), enable_multimodal=True, chunked_prefill_size=16)
    prompt = random_prompt(29) + seer.prompt_with([FIRST, TALL])
    replies = [check(engine, seer, prompt, [each, TALL], n=2) for each in (FIRST, SECOND, FIRST)]
    ids, length = replies[0]["prompt_ids"] + replies[0]["output_ids"], len(replies[0]["prompt_ids"])
    cached = [each["meta_info"]["cached_tokens"] for each in replies]
    assert cached == [0, 32, (length - 1) // 16 * 16]
    assert check(engine, seer, [*ids, 5], [FIRST, TALL])["meta_info"]["cached_tokens"] >= cached[2]

    # Scores from within an image end the hit there, so that only the rest of it is computed.
    assert ids[48] == ids[60] == IMAGE
    expected = (
        seer.seeing([FIRST, TALL]).logits(ids).log_softmax(1)[range(59, len(ids) - 1), ids[60:]]
    )
    scores = engine.logprobs(ids, 60, image_data=[FIRST, TALL])
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)
    assert_idle(engine)


@pytest.mark.parametrize(
    ("family", "is_deterministic"), [("gemma3-images", True), ("gemma4-images", False)]
)
def test_the_triton_kernels(start, seers, family, is_deterministic):
    pytest.importorskip("triton")
    engine = start(
        seer := seers(family), enable_multimodal=True, attention_backend="triton",
        enable_deterministic_inference=is_deterministic, chunked_prefill_size=32,
    )  # fmt: skip
    check(engine, seer, seer.prompt_with([FIRST]), [FIRST], max_new_tokens=1)


@BOTH
@pytest.mark.parametrize("seed", [0, 1])
def test_a_pool_too_small_for_all_never_cuts_an_image(start_on_cpu, seers, family, seed):
    draw, seer = random.Random(seed), seers(family)
    engine = start_on_cpu(
        seer, enable_multimodal=True, max_total_tokens=208, enable_mixed_chunk=bool(seed),
        chunked_prefill_size=draw.choice([48, 128]),
    )  # fmt: skip
    images = [draw.choices([FIRST, SECOND, TALL], k=draw.randint(0, 2)) for _ in range(6)]
    prompts = [random_prompt(draw.randrange(25)) + seer.prompt_with(each) for each in images]
    replies = engine.generate(
        None, GREEDY | {"n": 2}, prompts, image_data=images, return_logprob=True
    )
    for index, reply in enumerate(replies):
        seer.seeing(images[index // 2]).assert_greedy(reply)
    assert_idle(engine)


def test_a_prompt_whose_windows_do_not_fit_at_once_is_cut_between_images(start_on_cpu, seers):
    seer, images = seers("gemma3-images"), [FIRST, SECOND] * 3
    engine = start_on_cpu(seer, enable_multimodal=True, max_total_tokens=208)
    check(engine, seer, seer.prompt_with(images), images)


def test_a_small_gemma_4_reads_its_images_in_order(start_on_cpu, tmp_path):
    text = CONFIGS["gemma4-images"]["text_config"] | {"use_bidirectional_attention": None}
    seer = make_tiny_vision(tmp_path, "gemma4-images", text_config=text)
    engine = start_on_cpu(
        seer, enable_multimodal=True, chunked_prefill_size=16, enable_deterministic_inference=True
    )
    check(engine, seer, seer.prompt_with([TALL]), [TALL], max_new_tokens=2)


@BOTH
def test_a_chat_has_the_processors_ids(serve_on_threads, seers, family):
    pytest.importorskip("openai")
    if family == "gemma4-images":
        pytest.importorskip("torchvision")
    from tests.server.openai.calls import connect
    from tests.server.test_images import chat, image_part, text_part

    seer, images = seers(family), [FIRST, TALL, SECOND]
    first, tall, second = map(image_part, images)
    parts = [text_part("a\n"), first, tall, text_part("\n\nb"), second, text_part("c\n")]
    messages = [{"role": "user", "content": parts}]
    with connect(serve_on_threads(seer, enable_multimodal=True)) as client:
        reply = chat(client, messages)
    processor = transformers.AutoProcessor.from_pretrained(seer.path)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert reply["prompt_ids"] == [
        *processor(text=[text], images=[images], padding=False)["input_ids"][0]
    ]
    seer.seeing(images).assert_greedy(reply)


def test_what_would_be_computed_otherwise_is_refused(start_on_cpu, seers, tmp_path):
    seer = seers("gemma3-images")
    engine = start_on_cpu(seer, enable_multimodal=True)
    with pytest.raises(sidecar.RequestError, match="image 0 does not stand between"):
        engine.generate(
            None, GREEDY, [VISION_START, IMAGE, IMAGE, VISION_END], image_data=[FIRST] * 2
        )
    with pytest.raises(sidecar.RequestError, match="placeholders for images, but no image_data"):
        engine.generate(None, GREEDY, [5, VISION_START, 6])
    with pytest.raises(sidecar.RequestError, match="without enable_multimodal=True"):
        start_on_cpu(seer).generate(None, GREEDY, [5, VISION_START, 6], image_data=FIRST)
    with pytest.raises(sidecar.ConfigError, match="'triton' for images whose tokens see ahead"):
        start_on_cpu(seer, enable_multimodal=True, enable_deterministic_inference=True)

    shutil.copytree(seer.path, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_pan_and_scan": True}))
    with pytest.raises(sidecar.ConfigError, match="do_pan_and_scan"):
        engine = start_on_cpu(tmp_path, enable_multimodal=True)
        engine.generate(None, GREEDY, [5, VISION_START, 6], image_data=FIRST)
