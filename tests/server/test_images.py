"""Images as a client and OpenAI's client send them, held to transformers."""

import asyncio
import base64
import json
import shutil
import socket

import numpy as np
import openai
import pytest
import transformers

import sidecar
from sidecar.client.codec import with_images_as_text
from sidecar.media.decoding import open_image
from sidecar.protocol.generate import Generate
from tests.server.calls import call, refusal
from tests.server.openai.calls import IDS, connect
from tests.tiny import BOS, GREEDY
from tests.tiny_vision import FIRST, SECOND, as_png, make_tiny_vision, random_image

# Like LLaVA's own, it reads only lists of parts, and leaves BOS to the processor.
PARTS_ONLY = (
    "{% for message in messages %}{{ message.role }}: "
    "{% for _ in message.content | selectattr('type', 'equalto', 'image') %}<image>{% endfor %}"
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} "
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Its processor's template is in the older file, and its tokenizer has one for text alone."""
    llava = make_tiny_vision(tmp_path_factory.mktemp("llava"), "llava")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llava.path)
    tokenizer.add_bos_token, tokenizer.chat_template = True, "{{ messages[0].content }}"
    tokenizer.save_pretrained(llava.path)
    (llava.path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    return llava


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_tiny_vision(tmp_path_factory.mktemp("qwen"), "qwen2_vl")


def image_part(url, **more):
    if not isinstance(url, str):
        url = f"data:image/png;base64,{base64.b64encode(as_png(url)).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **more}}


def text_part(text):
    return {"type": "text", "text": text}


def chat(client, messages):
    """As one of the engine's replies."""
    (choice,) = client.chat.completions.create(
        model="default", messages=messages, temperature=0, max_tokens=6, logprobs=True,
        extra_body=IDS,
    ).choices  # fmt: skip
    pairs = zip(choice.logprobs.content, choice.token_ids, strict=True)
    meta_info = {"output_token_logprobs": [(each.logprob, token) for each, token in pairs]}
    ids = {"prompt_ids": choice.prompt_token_ids, "output_ids": choice.token_ids}
    return ids | {"meta_info": meta_info}


def test_a_chat_with_images_has_the_processors_ids(serve_on_threads, llava):
    processor = transformers.AutoProcessor.from_pretrained(llava.path)
    turns = [
        ("system", [text_part("Look.")]),
        ("user", [text_part("{{ 1 }}"), image_part(FIRST, detail="auto")]),
        ("assistant", [text_part("Noise.")]),
        ("user", [image_part(SECOND), text_part("And this?")]),
    ]
    with connect(serve_on_threads(llava)) as client:
        for some, images in [(turns, [FIRST, SECOND]), (turns[:1], [])]:
            whole = [{"role": role, "content": parts} for role, parts in some]
            plain = [
                {"role": role, "content": parts if role == "user" else parts[0]["text"]}
                for role, parts in some
            ]
            reply = chat(client, plain)
            (expected,) = processor.apply_chat_template(
                whole, add_generation_prompt=True, tokenize=True
            )
            assert reply["prompt_ids"] == [*expected] and reply["prompt_ids"].count(BOS) == 1
            llava.seeing(images).assert_greedy(reply)


def test_a_template_that_reads_both_kinds_of_content(serve_on_threads, qwen):
    messages = [
        {"role": "system", "content": "Look."},
        {"role": "user", "content": [text_part("a"), image_part(FIRST), text_part("b")]},
    ]
    with connect(server := serve_on_threads(qwen)) as client:
        qwen.seeing([FIRST]).assert_greedy(reply := chat(client, messages))
    pads = "<|image_pad|>" * 48
    assert server.get_tokenizer().decode(reply["prompt_ids"]) == (
        f"system: Look.</s>user: a<|vision_start|>{pads}<|vision_end|>b</s>assistant: "
    )


def test_the_server_reads_no_path_and_fetches_no_url(serve_on_threads, llava, tiny, tmp_path):
    FIRST.save(path := tmp_path / "first.png")
    server, prompt = serve_on_threads(llava), llava.prompt_with([FIRST])
    with socket.create_server(("127.0.0.1", 0)) as ours, connect(server) as client:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/first.png"
        for given, cause in [
            (str(path), "paths are not read"),
            (path.as_uri(), "file URLs are not fetched"),
            (url, "http URLs are not fetched"),
        ]:
            for route in ("/generate", "/logprobs"):
                body = {"input_ids": prompt, "image_data": given}
                assert cause in refusal(call(server, route, body), 400)
        for parts, cause in [
            *(([image_part(each)], "no data: URL") for each in (str(path), path.as_uri(), url)),
            ([image_part("data:image/png;base64,AAAA")], "image 0: the image is none of"),
            ([image_part(FIRST, detail="low")], "detail"),
            ([image_part(FIRST), text_part("<image>" * 8)], "a text spells one out"),
            ([{"type": "video_url", "video_url": {"url": url}}], "video_url"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause) as caught:
                chat(client, [{"role": "user", "content": parts}])
            assert caught.value.param == "messages"
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
    body = {"messages": [{"role": "user", "content": [image_part(FIRST)]}]}
    blind = serve_on_threads(tiny)
    assert "takes no images" in refusal(call(blind, "/v1/chat/completions", body), 400)


def test_a_processor_that_does_not_fit_is_a_400_and_text_still_works(
    serve_on_threads, llava, tmp_path
):
    file = shutil.copytree(llava.path, tmp_path / "model") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"crop_size": 8}))
    server = serve_on_threads(file.parent)
    body = {"messages": [{"role": "user", "content": [image_part(FIRST)]}]}
    assert "the vision tower takes" in refusal(call(server, "/v1/chat/completions", body), 400)
    with pytest.raises(sidecar.ConfigError, match="the vision tower takes"):
        server.generate(None, GREEDY, llava.prompt_with([FIRST]), image_data=FIRST)
    llava.assert_served_by(server)


def test_an_async_batch_and_new_weights_for_the_tower(serve_on_threads, qwen):
    server, trained = serve_on_threads(qwen), qwen.trained()
    server.update_weights_from_model(trained.model)
    assert server.verify_weights(trained.model) == []
    images = [[FIRST, SECOND], [], [SECOND]]
    replies = asyncio.run(
        server.async_generate(
            None, GREEDY, [*map(qwen.prompt_with, images)], return_logprob=True,
            image_data=[(np.asarray(FIRST), as_png(SECOND)), None, SECOND],
        )
    )  # fmt: skip
    for seen, reply in zip(images, replies, strict=True):
        trained.seeing(seen).assert_greedy(reply)


def test_each_frame_of_an_array_is_sent():
    clips = [np.stack([random_image(8, 8, 9 * k + i) for i in range(5)]) for k in range(2)]
    sent = with_images_as_text(Generate(video_data=[clips, None]))
    assert sent.image_data is sent.video_data[1] is None
    opened = [[open_image(each, False) for each in clip] for clip in sent.video_data[0]]
    assert np.array_equal([*map(np.stack, opened)], clips)
