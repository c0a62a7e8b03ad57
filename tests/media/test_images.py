"""Decoding, processing and the vision towers, against transformers and without an engine."""

import base64
import functools
import importlib.util
import io
import json
import re
import shutil
from array import array

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from sidecar.errors import ConfigError, RequestError
from sidecar.media import decoding
from sidecar.media.decoding import as_text, open_image
from sidecar.media.processing import Processors
from sidecar.media.reader import ImageReader
from sidecar.models.vision import VISION_FAMILIES, VisionSpec, VisionTower
from tests.tiny_vision import (
    CONFIGS,
    IMAGE,
    VIDEO,
    make_tiny_vision,
    random_image,
    tiny_vision_config,
)

HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
needs_torchvision = pytest.mark.skipif(not HAS_TORCHVISION, reason="needs torchvision")
FAMILIES = [x for x in VISION_FAMILIES if x in CONFIGS]  # the others have test files of their own
WITHOUT_VIDEOS = ("llava", "llava_next")
each_family = pytest.mark.parametrize("family", FAMILIES)

WIDE, TALL, LARGE = random_image(40, 17, 1), random_image(16, 33, 2), random_image(90, 61, 3)
CLIP = [random_image(24, 16, seed) for seed in range(9)]
SAMPLES = [
    pytest.param([WIDE], [], id="image"),
    pytest.param([LARGE], [], id="large"),
    pytest.param([WIDE, TALL, WIDE], [], id="images"),
    pytest.param([], [CLIP], id="video", marks=needs_torchvision),
    pytest.param([TALL], [CLIP[:4], CLIP[4:8]], id="both", marks=needs_torchvision),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def get(family):
        tiny = make_tiny_vision(tmp_path_factory.mktemp(family), family)
        spec = VisionSpec(transformers.AutoConfig.from_pretrained(tiny.path))
        return tiny, spec, Processors(spec, str(tiny.path), None)

    return get


def attach(processors, ids, images=None, videos=None, max_tokens=512):
    prompts = [array("i", ids)]
    reader = ImageReader(processors, None, False, max_tokens)
    return reader.attach(prompts, images, videos, False)[0]


def attach_all(processors, prompts, images, videos=None, max_tokens=99):
    return ImageReader(processors, None, False, max_tokens).attach(prompts, images, videos, True)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def same(first, second):
    return np.array_equal(np.asarray(first), np.asarray(second))


# Qwen3's deep features and timestamps are tested through the engine.
@pytest.mark.parametrize("family", [x for x in FAMILIES if not x.startswith("qwen3")])
@pytest.mark.parametrize(("images", "videos"), SAMPLES)
@torch.no_grad()
def test_features_and_positions_give_the_full_forward_pass(models, family, images, videos):
    tiny, spec, processors = models(family)
    if videos and family in WITHOUT_VIDEOS:
        with pytest.raises(RequestError, match="takes no videos"):
            attach(processors, tiny.prompt_with(images, videos), images, videos)
        return
    ids, attached = attach(processors, tiny.prompt_with(images, videos), images, videos)
    tower = VisionTower(spec, dict(tiny.model.named_parameters()))
    rows = tiny.model.get_input_embeddings()(torch.tensor(ids))
    for start, image in attached.placed:
        rows[start : start + image.num_tokens] = tower.encode(image)
    positions = torch.tensor(attached.rope_positions)[:, None] if spec.is_qwen else None
    hidden = tiny.model.model.language_model(inputs_embeds=rows[None], position_ids=positions)[0]
    expected = tiny.seeing(images, videos).logits(ids)
    assert (tiny.model.lm_head(hidden)[0] - expected).abs().max() < 1e-4
    assert (tiny.logits(ids) - expected)[-1].abs().max() > 1e-2

    again, checked = attach(processors, ids, images, videos)
    assert again == ids
    assert [(at, each.digest) for at, each in checked.placed] == [
        (at, each.digest) for at, each in attached.placed
    ]


@needs_torchvision
@each_family
@pytest.mark.parametrize(("images", "videos"), SAMPLES)
def test_ids_and_pixels_are_the_full_processors(models, family, images, videos):
    tiny, _, processors = models(family)
    images, videos = (images or [TALL], []) if family in WITHOUT_VIDEOS else (images, videos)
    processor = transformers.AutoProcessor.from_pretrained(tiny.path)
    parts = [{"type": "video"}] * len(videos) + [{"type": "image"}] * len(images)
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    expected = processor(
        text=[text], images=[images] if images else None, videos=videos or None, return_tensors="pt"
    )
    is_expanded = videos and processors.spec.has_timestamps
    given = expected.input_ids[0].tolist() if is_expanded else processor.tokenizer.encode(text)
    ids, attached = attach(processors, given, images, videos)
    assert list(ids) == expected.input_ids[0].tolist()
    for kind, name in [("image", "pixel_values"), ("video", "pixel_values_videos")]:
        if ours := [each.inputs["pixels"] for _, each in attached.placed if each.kind == kind]:
            if family == "llava_next":  # the processor pads all images to the most tiles
                blank = [expected[name].shape[1] - x.shape[1] for x in ours]
                ours = [
                    np.pad(x, [(0, 0), (0, n), *[(0, 0)] * 3])
                    for x, n in zip(ours, blank, strict=True)
                ]
            assert same(np.concatenate(ours), expected[name])


@each_family
def test_adjacent_images(models, family):
    _, spec, processors = models(family)
    ids, attached = attach(processors, [IMAGE, IMAGE, 7], [WIDE, TALL])
    (_, first), (start, second) = attached.placed
    assert start == first.num_tokens
    assert list(ids) == [IMAGE] * (first.num_tokens + second.num_tokens) + [7]
    assert [at for at, _ in attach(processors, ids, [WIDE, TALL])[1].placed] == [0, start]
    if spec.is_qwen:
        alone = attach(processors, [IMAGE, 7], TALL)[1].rope_positions
        assert same(attached.rope_positions[:, start:], alone + 5)  # WIDE is five tokens wide


@each_family
def test_a_tower_computes_with_the_slab_itself(models, family, monkeypatch):
    tiny, spec, processors = models(family)
    image = attach(processors, [IMAGE], WIDE)[1].placed[0][1]
    trained = dict(tiny.trained().model.named_parameters())
    expected = VisionTower(spec, trained).encode(image)
    values = [trained[each.name].detach() for each in spec.parameters()]
    slab = torch.zeros(sum(each.numel() for each in values))
    views = zip(spec.parameters(), slab.split([each.numel() for each in values]), strict=True)
    monkeypatch.setattr(transformers.PreTrainedModel, "_from_config", None)  # ZeRO-3's way in
    state = torch.get_rng_state()
    tower = VisionTower(spec, {each.name: view.view(each.shape) for each, view in views})
    tower.encode(image)
    slab.untyped_storage().resize_(0)
    slab.untyped_storage().resize_(4 * len(slab))
    slab.copy_(torch.cat([each.flatten() for each in values]))
    torch.testing.assert_close(tower.encode(image), expected)
    assert torch.equal(torch.get_rng_state(), state)
    halved = VisionTower(spec, {name: each.detach().bfloat16() for name, each in trained.items()})
    assert halved.encode(image).dtype == torch.bfloat16


@each_family
def test_names(models, family):
    tiny, spec, _ = models(family)
    own = dict(tiny.model.named_parameters())

    def renamed(name):
        return functools.reduce(lambda name, rule: re.sub(*rule, name), spec.renames, name)

    assert {each.name: each.shape for each in spec.parameters()} == {
        name: each.shape for name, each in own.items() if not re.search("language_m|lm_head", name)
    }
    assert [renamed(name) for name in own] == list(own)
    saved = {
        renamed(name): each for name, each in load_file(tiny.path / "model.safetensors").items()
    }
    dense = ({k: x for k, x in each.items() if ".experts." not in k} for each in (saved, own))
    torch.testing.assert_close(*dense, rtol=0, atol=0)
    published = ["visual.patch_embed.proj.weight", "model.norm.weight"] if spec.is_qwen else [
        "vision_tower.vision_model.post_layernorm.bias", "language_model.lm_head.weight",
        "model.vision_tower.vision_model.post_layernorm.bias", "language_model.model.norm.weight",
    ]  # fmt: skip
    published += ["visual.merger.ln_q.weight"] * family.startswith("qwen2")
    assert all(renamed(name) in own for name in published)


@pytest.mark.parametrize(
    ("family", "overrides", "named"),
    [
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "pixtral"),
        ("llava", {"vision_feature_layer": [-1, -4]}, "vision_feature_layer"),
        ("llava", {"image_token_index": 264}, "image_token_id"),
        ("llava_onevision", {"vision_feature_select_strategy": "default"}, "select_strategy"),
        ("qwen2_5_vl", {"vision_config": CONFIGS["qwen2_vl"]["vision_config"]}, "out_hidden_size"),
    ],
)
def test_a_config_that_cannot_work(family, overrides, named):
    with pytest.raises(ConfigError, match=named):
        VisionSpec(tiny_vision_config(family, **overrides))


def test_equal_things_are_shared_within_a_call(models, monkeypatch):
    processors, calls, process = models("qwen2_vl")[2], [], Processors.image
    monkeypatch.setattr(Processors, "image", lambda *args: calls.append(1) or process(*args))
    prompts = [array("i", [first, IMAGE]) for first in (1, 1, 2, 1)] + [array("i", [1])]
    data = [WIDE, [encoded(WIDE)], as_text(WIDE), TALL, None]
    first, reference, other_text, other_image, plain = attach_all(processors, prompts, data)
    assert len(calls) == 2
    assert first[0] is reference[0] and first[1] is reference[1]
    assert other_text[0][0] == 2 and other_text[1].placed[0][1] is first[1].placed[0][1]
    assert other_image[1].placed[0][1].digest != first[1].placed[0][1].digest
    assert plain == (prompts[4], None)
    for_all = attach_all(processors, prompts[:3], WIDE)
    assert [each[0] for each in for_all] == [first[0], reference[0], other_text[0]]
    with pytest.raises(RequestError, match="2 entries for 5 prompts"):
        attach_all(processors, prompts, data[:2])


def test_equal_patches_in_another_grid_have_another_digest(models):
    images = [Image.new("RGB", size) for size in [(16, 32), (32, 16)]]
    (_, tall), (_, wide) = attach(models("qwen2_vl")[2], [IMAGE] * 2, images)[1].placed
    assert same(tall.inputs["pixels"], wide.inputs["pixels"]) and tall.digest != wide.digest


@pytest.mark.parametrize(
    ("ids", "images", "message"),
    [
        ([1], [WIDE], "0 image placeholders .* for 1 images"),
        ([IMAGE] * 3, [WIDE, TALL], "3 image placeholders for 2 images.* the 18 "),
        ([IMAGE] * 8 + [1] + [IMAGE] * 10, [WIDE, TALL], "fills 10 tokens, and the prompt has 8"),
        ([IMAGE, VIDEO], [WIDE], "1 video placeholders for 0 videos"),
        ([IMAGE] * 9, [WIDE] * 9, "at least 40 tokens, and there is room for 39"),
        ([IMAGE] * 1025, [WIDE] * 1025, "1025 images"),
        ([IMAGE] * 2, [WIDE, None], "image 1: .* not NoneType"),
    ],
)
def test_counts_that_do_not_fit(models, ids, images, message):
    with pytest.raises(RequestError, match=message):
        attach(models("qwen2_vl")[2], ids, images, max_tokens=39)


def test_an_image_without_room_is_not_processed(models, monkeypatch):
    processors = models("qwen2_vl")[2]
    length = len(attach(processors, [1, IMAGE], LARGE)[0])
    assert len(attach(processors, [1, IMAGE], LARGE, max_tokens=length)[0]) == length
    monkeypatch.setattr(Processors, "image", None)
    with pytest.raises(RequestError, match=f"at least {length} tokens"):
        attach(processors, [1, IMAGE], LARGE, max_tokens=length - 1)


def test_placeholders_without_images_stay(models):
    assert attach(models("llava")[2], [1, IMAGE]) == (array("i", [1, IMAGE]), None)


@needs_torchvision
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava_onevision"])
def test_forms_and_limits_of_videos(models, family):
    processors, prompts = models(family)[2], [array("i", [VIDEO])] * 4
    forms = [CLIP, np.stack(CLIP), [np.stack(CLIP)], [[as_text(frame) for frame in CLIP]]]
    first, *others = attach_all(processors, prompts, None, forms)
    assert all(each[1] is first[1] for each in others)
    assert attach_all(processors, prompts, None, CLIP, len(first[0]))[3][0] == first[0]
    for video, message in [
        ("clip.mp4", "video files are not read"),
        ([[]], "0 frames"),
        ([WIDE] * 2049, "2049 frames"),
        ([Image.new("RGB", (1024, 1024))] * 1025, "pixels in all"),
        ([WIDE, TALL], "frame 1 has the size"),
        (np.stack(CLIP) / 255, "must be uint8"),
        ([WIDE] + [b"never opened"] * 999, "room for 512"),
    ]:
        with pytest.raises(RequestError, match=message):
            attach(processors, [VIDEO], None, video)


@pytest.mark.skipif(HAS_TORCHVISION, reason="needs torchvision to be missing")
def test_videos_ask_for_torchvision(models):
    with pytest.raises(ConfigError, match="torchvision"):
        attach(models("qwen2_vl")[2], [VIDEO], None, CLIP)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llava", None, "cannot load the model's image processor"),
        ("llava", {"crop_size": 8}, "the vision tower takes"),
        ("qwen2_vl", {"merge_size": 1}, "merge_size"),
        ("llava_onevision", {"image_grid_pinpoints": [[12, 12]]}, "image_grid_pinpoints"),
    ],
)
def test_a_bad_processor_fails_only_images(models, tmp_path, family, change, message):
    tiny, spec, _ = models(family)
    file = shutil.copytree(tiny.path, tmp_path / "model") / "preprocessor_config.json"
    if change:
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    else:
        file.unlink()
    processors = Processors(spec, str(file.parent), None)
    shutil.rmtree(file.parent)
    assert attach(processors, [1, 2]) == (array("i", [1, 2]), None)
    with pytest.raises(ConfigError, match=message):
        attach(processors, [IMAGE], WIDE)


def test_forms_of_an_image(tmp_path):
    path, data = tmp_path / "wide.png", encoded(WIDE)
    path.write_bytes(data)
    text = base64.encodebytes(data).decode()
    for given in [
        WIDE,
        np.array(WIDE),
        data,
        text,
        f"data:image/png;base64,{text}",
        path,
        str(path),
    ]:
        assert same(open_image(given, allows_paths=True), WIDE)
        assert same(open_image(as_text(given), allows_paths=False), WIDE)
    for given in [path, str(path)]:
        with pytest.raises(RequestError, match="paths are not read"):
            open_image(given, allows_paths=False)
    for kind in decoding.FORMATS:
        assert open_image(encoded(WIDE, kind), False).size == WIDE.size


def test_exif_turns_a_file_and_not_a_pil_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(WIDE, exif=exif)
    assert same(open_image(data, False), np.rot90(WIDE, -1))
    opened = Image.open(io.BytesIO(data))
    assert same(open_image(opened, False), WIDE) and same(open_image(as_text(opened), False), WIDE)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "1"])
def test_other_modes_become_what_the_processor_makes_of_them(models, mode):
    tiny, _, processors = models("qwen2_vl")
    image = WIDE.convert(mode)
    if "A" in mode:
        image.putalpha(random_image(*WIDE.size, 9).convert("L"))
    expected = tiny.seeing([image]).pixel_inputs["pixel_values"]
    for given in [image, encoded(image), as_text(image)]:
        assert same(attach(processors, [IMAGE], given)[1].placed[0][1].inputs["pixels"], expected)


def test_bad_images(monkeypatch):
    header = bytearray(encoded(WIDE, "BMP"))
    header[18:26] = (9000).to_bytes(4, "little") * 2
    for given, message in [
        ("http://image.invalid/a.png", "http URLs are not fetched"),
        ("HTTPS://image.invalid/a.png", "https URLs are not fetched"),
        ("file:a.png", "file URLs are not fetched"),
        ("missing.png", "not base64, nor the path of a file"),
        ("\0é", "not base64"),
        (b"", "none of PNG"),
        (encoded(WIDE, "EPS"), "none of PNG"),
        (encoded(WIDE, "TIFF"), "none of PNG"),
        (encoded(WIDE)[:200], "cannot decode"),
        (header, "9000x9000 pixels"),
        (Image.new("RGB", (0, 4)), "0x4 pixels"),
        (Image.new("RGB", (201, 1)), "ratio"),
        ({"url": "a"}, "not dict"),
    ]:
        with pytest.raises(RequestError, match=message):
            open_image(given, allows_paths=True)
    monkeypatch.setattr(decoding, "MAX_IMAGE_BYTES", 100)
    for given in [encoded(WIDE), as_text(WIDE), __file__]:
        with pytest.raises(RequestError, match="bytes; the limit is 100"):
            open_image(given, allows_paths=True)
