"""Each file that we read, saved again by a person, gives the same result or names the cause."""

import asyncio
import functools
import json
import shutil

import peft
import pytest
import torch

import sidecar
from sidecar.bench.prompt_file import read_prompts
from sidecar.config import EngineConfig
from sidecar.runner.kv_scales import read_scales
from sidecar.server.openai.template import ChatTemplate
from sidecar.text.tokenizer import Tokenizer
from sidecar.weights.checkpoint.model_files import ModelFiles
from tests.server.openai.test_batches import Bench, ended, line
from tests.tiny import SMALL, make_tiny, save_byte_tokenizer, with_adapter
from tests.tiny_vision import make_tiny_vision, random_image

TEMPLATE = "{% for m in messages %}\n<s>{{ m.role }}:\n{{ m.content }}</s>\n{% endfor %}"
CHAT = [{"role": "user", "content": "Héllo"}]
MODULE = "sentence_transformers.models."
SCALES = {"dtype": "float8_e4m3fn", "scaling_factor": {0: {0: 0.5}}}
JSON_FILES = {
    "policy/generation_config.json": {"eos_token_id": [*range(1, 256, 2)]},
    "policy/added_tokens.json": {"llo": 259},
    "policy/special_tokens_map.json": {"pad_token": "<tool>"},
    "sentences/modules.json": [
        {"path": "", "type": MODULE + "Transformer"}, {"path": "pool", "type": MODULE + "Pooling"},
    ],
    "sentences/pool/config.json": {"pooling_mode": "max"},
    "sentences/sentence_bert_config.json": {"do_lower_case": True},
    "sentences/config_sentence_transformers.json": {"truncate_dim": 8},
    "merges/tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"},
    "merges/vocab.json": {"a": 0, "b": 1, "ab": 2},
    "words/tokenizer_config.json": {"tokenizer_class": "BertTokenizer"},
    "scales/scales.json": {"kv_cache": SCALES},
}  # fmt: skip
TEXT_FILES = {
    "policy/chat_template.jinja": TEMPLATE,
    "policy/additional_chat_templates/other.jinja": TEMPLATE + "!",
    "template/chat.jinja": TEMPLATE,
    "merges/merges.txt": "#version: 0.2\na b\n",
    "words/vocab.txt": "[UNK]\n[CLS]\n[SEP]\na\nab\n",
    "prompts/prompts.jsonl": '{"input_ids": [1, 2]}\n{"input_ids": [3]}\n',
    "batch/requests.jsonl": (line("a", "é") + b"\n" + line("b")).decode(),
}
SAVED_BY_LIBRARIES = [
    "policy/config.json", "policy/tokenizer.json", "policy/tokenizer_config.json",
    "policy/model.safetensors.index.json", "lora/adapter_config.json",
    "vision/preprocessor_config.json", "vision/processor_config.json",
]  # fmt: skip


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    model = make_tiny(root / "sentences", "llama").model
    save_byte_tokenizer(root / "sentences")
    model.save_pretrained(root / "policy", max_shard_size="300KB")
    save_byte_tokenizer(root / "policy")
    lora = peft.LoraConfig(r=4, lora_alpha=3, target_modules=["q_proj"])
    with_adapter(model, lora).save_pretrained(root / "lora")
    make_tiny_vision(root / "vision", "llava")
    texts = {name: json.dumps(each, indent=1) for name, each in JSON_FILES.items()}
    for name, text in (texts | TEXT_FILES).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


@functools.cache
def result_of(folder):
    """All that the folder's files decide."""
    match folder.name:
        case "policy":
            files = ModelFiles(EngineConfig(model_path=str(folder)))
            tokenizer, shards = files.tokenizer.for_callers, files.checkpoint.weight_files()
            chats = [
                tokenizer.apply_chat_template(CHAT, chat_template=x) for x in ("default", "other")
            ]
            names = [each.name for each in shards]
            return files.spec.hf_config, files.eos_ids, chats, tokenizer.pad_token, names
        case "lora":
            with sidecar.Engine(folder.with_name("policy"), **SMALL, enable_lora=True) as engine:
                engine.load_lora_adapter("a", folder)
                return engine.logprobs([[1, 2, 3]], lora_path="a")
        case "sentences":
            return ModelFiles(EngineConfig(model_path=str(folder))).spec.task
        case "vision":
            with sidecar.Engine(folder, **SMALL) as engine:
                params, image = {"max_new_tokens": 2}, random_image(20, 16)
                reply = engine.generate("a<image>", params, None, True, image_data=image)
                return reply["meta_info"]["output_token_logprobs"]
        case "merges" | "words":
            config = EngineConfig(
                model_path=str(folder.with_name("policy")), tokenizer_path=str(folder)
            )
            return ModelFiles(config).tokenizer.for_callers.encode("ab")
        case "template":
            tokenizer = Tokenizer(str(folder.with_name("policy")), None, False)
            source = ChatTemplate(tokenizer, str(folder / "chat.jinja"), None)._source(None)
            return tokenizer.for_callers.apply_chat_template(CHAT, chat_template=source)
        case "scales":
            return read_scales(folder / "scales.json", 1, torch.float8_e4m3fn, 0, 1)
        case "prompts":
            return read_prompts(folder / "prompts.jsonl", 8, list)
    return asyncio.run(answers_to(folder / "requests.jsonl"))


async def answers_to(file):
    bench = Bench(file.with_name("stored"))
    batch = await ended(await bench.start(file.read_bytes()))
    return [each["response"]["body"] for each in bench.read(batch.output_file_id)]


@pytest.mark.parametrize("name", [*SAVED_BY_LIBRARIES, *JSON_FILES, *TEXT_FILES])
def test_a_file_saved_again(clean, tmp_path, name):
    kind, text = name.split("/")[0], (clean / name).read_text(encoding="utf-8")
    windows = text.replace("\n", "\r\n")
    ways = [  # the bytes, and what an error must say if they may be refused
        (windows.encode(), None),
        (text.encode("utf-8-sig"), "byte order mark"),
        (windows.encode("utf-16"), "is in UTF-16"),
        (text.encode("utf-16-be"), "is in UTF-16"),
    ]
    if ".json" in name:  # in a template a blank line is text, and in vocab.txt a token
        ways.append((("\n" + text.replace("\n", "\n \n") + "\n\n").encode(), None))
    if kind not in ("template", "scales", "prompts", "batch") and "additional" not in name:
        ways.append((text.encode(), "letter case"))  # we look for it by name
    for index, (data, cause) in enumerate(ways):
        file = tmp_path / str(index) / name
        for folder in {kind, "policy"}:
            shutil.copytree(clean / folder, tmp_path / str(index) / folder)
        file.write_bytes(data)
        if cause == "letter case":
            file = file.rename(file.with_name(file.name.capitalize()))
        try:
            assert result_of(tmp_path / str(index) / kind) == result_of(clean / kind), cause
        except sidecar.SidecarError as problem:
            assert cause and cause in str(problem)
            assert kind == "batch" or file.name in str(problem)
