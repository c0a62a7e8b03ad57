"""Llama 3.2 Vision, whose text reads images by cross-attention, held to transformers."""

import dataclasses
import json

import pytest
import torch
import transformers

import sidecar
from tests.tiny import BOS, EOS, GREEDY, Tiny, assert_idle, saved
from tests.tiny_vision import FIRST, IMAGE, SECOND, random_image, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*one sequence at a time")

SQUARE, TALL = random_image(8, 8, seed=2), random_image(7, 30, seed=3)
TEXT = {
    "vocab_size": IMAGE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "cross_attention_layers": [1, 3],
    "max_position_embeddings": 512, "initializer_range": 0.15, "bos_token_id": BOS,
    "eos_token_id": EOS, "pad_token_id": 258,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}  # fmt: skip
TOWER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_global_layers": 1,
    "attention_heads": 2, "image_size": 8, "patch_size": 4, "intermediate_layers_indices": [0],
    "vision_output_dim": 64, "initializer_range": 0.15,
}  # fmt: skip
PROMPTS = [
    ("<s>Look <image>at it", [FIRST]),
    ("<s>Look <image>at it", [SECOND]),
    ("<s><image><image>Two, and<image>one more", [SQUARE, FIRST, TALL]),
    ("<s>Last: <image> or <image>", [TALL, SQUARE]),
    ("<s>No image", []),
]


@dataclasses.dataclass
class Judge(Tiny):
    """The whole forward pass, with the processor's mask. Sampled tokens repeat its last row."""

    inputs: dict

    @torch.no_grad()
    def logits(self, ids):
        inputs = {k: v for k, v in self.inputs.items() if k not in ("input_ids", "attention_mask")}
        if (mask := inputs.get("cross_attention_mask")) is not None:
            rows = torch.arange(len(ids)).clamp(max=mask.shape[1] - 1)
            inputs["cross_attention_mask"] = mask[:, rows]
        return self.model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].double()


def judge(tiny, text, images):
    processor = transformers.AutoProcessor.from_pretrained(tiny.path)
    inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    return Judge(tiny.model, tiny.path, dict(inputs))


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    """As in the published ones, the image's token is the first without a logit."""
    config = transformers.MllamaConfig(
        text_config=TEXT, vision_config=TOWER, image_token_index=IMAGE
    )
    torch.manual_seed(0)
    model = transformers.MllamaForConditionalGeneration(config).eval()
    for name, each in model.state_dict().items():
        if name.endswith("gate"):  # they start closed
            each.fill_(1.0)
    tiny = saved(model, path := tmp_path_factory.mktemp("mllama"))
    save_tokenizer(path, "mllama")
    template = path / "chat_template.jinja"
    template.write_text("<s>" + template.read_text())
    for name, settings in {
        "tokenizer": json.loads((path / "tokenizer_config.json").read_text())
        | {"image_token": "<image>"},
        "preprocessor": {
            "image_processor_type": "MllamaImageProcessor",
            "processor_class": "MllamaProcessor",
            "size": {"height": 8, "width": 8},
        },
    }.items():
        (path / f"{name}_config.json").write_text(json.dumps(settings))
    return tiny


def check_rollout(engine, tiny, **params):
    texts, images = map(list, zip(*PROMPTS, strict=True))
    replies = engine.generate(
        texts, GREEDY | {"n": 2} | params, image_data=images, return_logprob=True
    )
    for index, reply in enumerate(replies):
        own = judge(tiny, *PROMPTS[index // 2])
        assert reply["prompt_ids"] == own.inputs["input_ids"][0].tolist()
        own.assert_greedy(reply)
    assert judge(tiny, *PROMPTS[1]).gaps(replies[0]).max() > 1e-2
    assert_idle(engine)
    return replies


def test_groups_preemption_an_update_and_a_release(start, seer):
    engine = start(seer, enable_multimodal=True, enable_memory_saver=True, max_total_tokens=160)
    check_rollout(engine, seer, max_new_tokens=4)
    with engine.handover((trained := seer.trained()).model):
        pass
    assert engine.verify_weights(trained.model) == []
    replies = check_rollout(engine, trained, max_new_tokens=45)
    assert any(each["meta_info"]["num_retractions"] for each in replies[:8])


def test_a_second_turn_and_scores_over_http(serve_on_threads, seer):
    pytest.importorskip("openai")
    from tests.server.openai.calls import connect
    from tests.server.test_images import chat, image_part, text_part

    server = serve_on_threads(seer, enable_multimodal=True)
    with connect(server) as client:
        reply = chat(client, [{"role": "user", "content": [image_part(FIRST), text_part("?")]}])
    own = judge(seer, "<s>user: <image>?</s>assistant: ", [FIRST])
    ids, place = reply["prompt_ids"] + reply["output_ids"], reply["prompt_ids"].index(IMAGE)
    assert reply["prompt_ids"] == own.inputs["input_ids"][0].tolist()
    own.assert_greedy(reply)
    own.assert_greedy(
        server.generate(None, GREEDY, [*ids, 5], image_data=FIRST, return_logprob=True)
    )

    expected = own.logits(ids).log_softmax(1)[range(place, len(ids) - 1), ids[place + 1 :]]
    scores = server.logprobs(ids, place + 1, image_data=FIRST)
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)
    with pytest.raises(sidecar.RequestError, match=f"image token at position {place}"):
        server.logprobs(ids, place, image_data=FIRST)


def test_the_image_token_is_no_part_of_the_vocabulary(start_on_cpu, seer):
    engine, (text, images) = start_on_cpu(seer, enable_multimodal=True), PROMPTS[0]
    reply = engine.generate(text, GREEDY | {"repetition_penalty": 1.5}, image_data=images)
    ids, own = [*reply["prompt_ids"]], judge(seer, text, images)
    for token in reply["output_ids"]:
        logits, seen = own.logits(ids)[-1], [*{*ids} - {IMAGE}]
        logits[seen] *= torch.where(logits[seen] > 0, 1 / 1.5, 1.5)
        assert token == logits.argmax()
        ids.append(token)
    with pytest.raises(sidecar.RequestError, match="logit_bias"):
        engine.generate(text, {"logit_bias": {IMAGE: 1}}, image_data=images)
    with pytest.raises(sidecar.RequestError, match="placeholders for images, but no image_data"):
        engine.generate(text, GREEDY)
    with pytest.raises(sidecar.RequestError, match="without enable_multimodal=True"):
        start_on_cpu(seer).generate("a", GREEDY, image_data=FIRST)
