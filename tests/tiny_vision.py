"""Tiny seeded models that see, with transformers' full forward pass as the independent answer."""

import dataclasses
import functools
import io
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.tiny import (
    BOS,
    EOS,
    FAMILIES,
    HYBRID,
    SHARED_EXPERT,
    VOCAB,
    Tiny,
    random_prompt,
    save_byte_tokenizer,
    saved,
)

IMAGE, VIDEO, VISION_START, VISION_END = 259, 260, 261, 262

_TEXT = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "initializer_range": 0.15, "bos_token_id": BOS, "eos_token_id": EOS,
}  # fmt: skip
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_QWEN = {
    "text_config": _TEXT | {"rope_parameters": _MROPE}, "image_token_id": IMAGE,
    "video_token_id": VIDEO, "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}  # fmt: skip
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.15}
_QWEN3_TOWER = _QWEN_TOWER | {
    "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64,
    "num_position_embeddings": 16,
}  # fmt: skip
_HYBRID_TEXT = _TEXT | HYBRID | {
    "head_dim": 32, "rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]},
}  # fmt: skip
_LLAVA_TOWER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 12, "patch_size": 4,
}  # fmt: skip
_PINPOINTS = [[12, 12], [12, 24], [24, 12], [24, 24], [24, 36]]

CONFIGS = {
    "qwen2_vl": _QWEN | {"vision_config": _QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": _QWEN | {
        "vision_config": _QWEN_TOWER | {
            "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "window_size": 16,
            "fullatt_block_indexes": [1], "tokens_per_second": 30,
        },
    },
    "qwen3_vl": _QWEN | {
        "text_config": _TEXT | {"head_dim": 16, "rope_parameters": _MROPE, "num_hidden_layers": 3},
        "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN | {"text_config": _HYBRID_TEXT, "vision_config": _QWEN3_TOWER},
    "qwen3_5_moe": _QWEN | {
        "text_config": _HYBRID_TEXT | SHARED_EXPERT, "vision_config": _QWEN3_TOWER,
    },
    # An image has more tokens than a page, and than a window.
    "gemma3-images": {
        "text_config": _TEXT | FAMILIES["gemma3"][1] | {
            "head_dim": 16, "vocab_size": VOCAB + 8, "final_logit_softcapping": None,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "num_hidden_layers": 3,  # what images see in the last layer reaches no later token
        },
        "vision_config": _LLAVA_TOWER | {"image_size": 48, "vision_use_head": False},
        "mm_tokens_per_image": 36, "image_token_index": IMAGE, "boi_token_index": VISION_START,
        "eoi_token_index": VISION_END, "initializer_range": 0.15,
    },
    "gemma4-images": {
        "text_config": _TEXT | FAMILIES["gemma4"][1] | {
            "head_dim": 16, "use_bidirectional_attention": "vision", "initializer_range": 0.05,
        },
        "vision_config": {
            "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16,
            "num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 2,
            "pooling_kernel_size": 2, "position_embedding_size": 64, "standardize": True,
            "use_clipped_linears": True, "initializer_range": 0.15,
        },
        "image_token_id": IMAGE, "video_token_id": VIDEO, "boi_token_id": VISION_START,
        "eoi_token_id": VISION_END,
    },
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"}, "image_token_index": IMAGE,
        "vision_config": _LLAVA_TOWER | {"model_type": "clip_vision_model"}, "image_seq_length": 9,
    },
    "llava_next": {
        "text_config": _TEXT | {"model_type": "mistral"}, "image_token_index": IMAGE,
        "vision_config": _LLAVA_TOWER | {"model_type": "clip_vision_model"},
        "image_grid_pinpoints": _PINPOINTS,
    },
    "llava_onevision": {
        "text_config": _TEXT | {"model_type": "qwen2"}, "image_token_index": IMAGE,
        "video_token_index": VIDEO, "image_grid_pinpoints": _PINPOINTS,
        "vision_config": _LLAVA_TOWER | {
            "model_type": "siglip_vision_model", "vision_use_head": False,
        },
        "vision_aspect_ratio": "anyres_max_4",
    },
}  # fmt: skip

_QWEN_PIXELS = {"patch_size": 4, "min_pixels": 2 * 64, "max_pixels": 48 * 64}  # 64 to a token
_QWEN_PARTS = {
    "preprocessor": _QWEN_PIXELS | {"image_processor_type": "Qwen2VLImageProcessor"},
    "video_preprocessor": _QWEN_PIXELS | {"video_processor_type": "Qwen2VLVideoProcessor"},
}
_QWEN3_PARTS = _QWEN_PARTS | {
    "video_preprocessor": {
        "video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 4, "do_sample_frames": False,
        "size": {"shortest_edge": 128, "longest_edge": 4096},
    },
    "processor": {"processor_class": "Qwen3VLProcessor"},
}  # fmt: skip
_TILE = {"height": 12, "width": 12}
_PROCESSOR_FILES = {
    "qwen2_vl": _QWEN_PARTS | {"processor": {"processor_class": "Qwen2VLProcessor"}},
    "qwen2_5_vl": _QWEN_PARTS | {"processor": {"processor_class": "Qwen2_5_VLProcessor"}},
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "qwen3_5_moe"], _QWEN3_PARTS),
    "gemma3-images": {
        "preprocessor": {
            "image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48},
        },
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 36},
    },
    "gemma4-images": {
        "preprocessor": {
            "image_processor_type": "Gemma4ImageProcessor", "patch_size": 2,
            "pooling_kernel_size": 2, "max_soft_tokens": 70,
            "feature_extractor_type": "Gemma4AudioFeatureExtractor",
        },
        "video_preprocessor": {"video_processor_type": "Gemma4VideoProcessor"},
        "processor": {"processor_class": "Gemma4Processor"},
    },
    "llava": {
        "preprocessor": {
            "image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 12},
            "crop_size": _TILE,
        },
        "processor": {
            "processor_class": "LlavaProcessor", "patch_size": 4, "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    },
    "llava_next": {
        "preprocessor": {
            "image_processor_type": "LlavaNextImageProcessor", "size": {"shortest_edge": 12},
            "crop_size": _TILE, "image_grid_pinpoints": _PINPOINTS,
        },
        "processor": {
            "processor_class": "LlavaNextProcessor", "patch_size": 4,
            "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default",
        },
    },
    "llava_onevision": {
        "preprocessor": {
            "image_processor_type": "LlavaOnevisionImageProcessor", "size": _TILE,
            "image_grid_pinpoints": _PINPOINTS,
        },
        "video_preprocessor": {
            "video_processor_type": "LlavaOnevisionVideoProcessor", "size": _TILE,
        },
        "processor": {
            "processor_class": "LlavaOnevisionProcessor", "num_image_tokens": 9,
            "vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_4",
        },
    },
}  # fmt: skip

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}IMAGE{% elif part.type == 'video' %}VIDEO"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclasses.dataclass
class TinyVision(Tiny):
    images: tuple = ()
    videos: tuple = ()

    @property
    def family(self):
        return self.model.config.model_type

    @property
    def is_qwen(self):
        return self.family.startswith("qwen")

    def prompt_with(self, images=(), videos=(), seed=0):
        """Text around one placeholder for each image. The images come first."""
        ids = random_prompt(5, seed)
        for index, token in enumerate([IMAGE] * len(images) + [VIDEO] * len(videos)):
            ids += [VISION_START, token, VISION_END] if "llava" not in self.family else [token]
            ids += random_prompt(3, 1000 * (index + 1) + seed)
        return ids

    def seeing(self, images=(), videos=()):
        return dataclasses.replace(self, images=tuple(images), videos=tuple(videos))

    def trained(self, seed=1):
        return dataclasses.replace(self, model=super().trained(seed).model)

    @functools.cached_property
    def pixel_inputs(self):
        if self.videos:
            processor = transformers.AutoProcessor.from_pretrained(self.path)
            text = processor.decode(self.prompt_with(self.images, self.videos))
            images = [list(self.images)] if self.images else None
            videos = [np.stack(frames) for frames in self.videos]
            inputs = processor(text=[text], images=images, videos=videos, return_tensors="pt")
            of_text = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
            return {name: each for name, each in inputs.items() if name not in of_text}
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(self.path)  # needs no torchvision
        inputs = processor([list(self.images)], return_tensors="pt")
        return {name: each for name, each in inputs.items() if not name.startswith("num_")}

    @torch.no_grad()
    def logits(self, ids, prompt_length=None):
        """Over expanded ids. A placeholder after `prompt_length` was sampled, and is plain text."""
        if not (self.images or self.videos):
            return super().logits(ids)
        ids = torch.tensor([list(ids)], device=self.model.device)
        embedding = self.model.get_input_embeddings()
        if self.family == "gemma4":  # it reads any placeholder as padding, which is 0
            sampled = ids[:, prompt_length or ids.shape[1] :]
            sampled[sampled == IMAGE] = 0
            inputs = self.pixel_inputs | {"mm_token_type_ids": (ids == IMAGE).long()}
            return self.model(input_ids=ids, use_cache=False, **inputs).logits[0].double()
        embedded = embedding(ids)
        if prompt_length is not None:
            ids[:, prompt_length:] = 0
        inputs = {name: each.to(ids.device) for name, each in self.pixel_inputs.items()}
        if self.is_qwen:
            inputs["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
        if self.family == "gemma3":
            inputs["token_type_ids"] = (ids == IMAGE).long()
        with embedding.register_forward_hook(lambda *_: embedded):
            return self.model(input_ids=ids, use_cache=False, **inputs).logits[0].double().cpu()

    def output_logprobs(self, reply, temperature=1.0):
        length = len(reply["prompt_ids"])
        logits = self.logits(reply["prompt_ids"] + reply["output_ids"], length)
        return (logits[length - 1 : -1] / temperature).log_softmax(1)


def tiny_vision_config(family, **overrides):
    settings = json.loads(json.dumps(CONFIGS[family] | overrides))  # configs change what they get
    return transformers.AutoConfig.for_model(family.removesuffix("-images"), **settings)


def make_tiny_vision(path, family, **overrides):
    config = tiny_vision_config(family, **overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, each in model.state_dict().items():  # as initialised, these do nothing
        if name.endswith(("put_min", "put_max")):
            each.fill_(2.0 if name.endswith("max") else -2.0)
        elif name.endswith(("mm_input_projection_weight", "position_embedding_table")):
            each.normal_(std=0.15)
    tiny = TinyVision(saved(model, path).model, path)
    save_tokenizer(path, tiny.family)
    for name, settings in _PROCESSOR_FILES[family].items():
        (path / f"{name}_config.json").write_text(json.dumps(settings))
    return tiny


def random_image(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def save_tokenizer(path, family):
    is_qwen = family.startswith("qwen")
    image, video = ("<|image_pad|>", "<|video_pad|>") if is_qwen else ("<image>", "<video>")
    start, end = "<|vision_start|>", "<|vision_end|>"
    save_byte_tokenizer(path)
    core = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    core.add_special_tokens([image, video, start, end])
    if family == "gemma3":  # as in its own, a run of line breaks is one token
        core.add_tokens(["\n" * count for count in range(2, 7)])
    core.save(str(path / "tokenizer.json"))
    if family.startswith("gemma"):
        names = {"image_token": image, "boi_token": start, "eoi_token": end}
        names |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<tool>")
        settings = json.loads((path / "tokenizer_config.json").read_text())
        (path / "tokenizer_config.json").write_text(json.dumps(settings | names))
        image = start if family == "gemma3" else image
    if is_qwen:
        image, video = start + image + end, start + video + end
    template = _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)
    (path / "chat_template.jinja").write_text(template)


FIRST, SECOND = random_image(64, 48), random_image(64, 48, seed=1)


def as_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
