"""What the manual's examples assume: tiny models, local servers, and names such as `policy`."""

import ast
import base64
import builtins
import copy
import math
import re
from functools import cached_property
from pathlib import Path

import numpy as np
import peft
import PIL.Image
import torch
import transformers

import sidecar
from sidecar import lang
from sidecar.integrations.trl import make_rollout_func
from tests.eagle_head import Head
from tests.integrations.watched import QUESTIONS, datasets, make_tokenizer, reward, trl
from tests.tiny import GREEDY, make_tiny
from tests.tiny_vision import FIRST, as_png, make_tiny_vision
from tests.weights.adapters import adapted

# The examples run in the folder that `make_files` fills, so these are paths within it.
POLICY, JUDGE, EMBEDDER = "policy", "judge", "embedder"
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": POLICY,
    "Qwen/Qwen3-1.7B": POLICY,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": JUDGE,
    "sentence-transformers/all-MiniLM-L6-v2": EMBEDDER,
    "10.0.0.1": "127.0.0.1",
    "nccl": "gloo",
}
_SERVER = "http://127.0.0.1:30000"
_ELSEWHERE = re.compile(r"\w+://.*|[\d.]{7,}(:\d+)?|localhost.*|[\w.-]+/[\w.-]+")


def make_files(folder):
    """Save the models and files that examples name, and return the policy."""
    tiny = make_tiny(folder / POLICY, "qwen3", hidden_size=64, eos_token_id=[*range(240, 258)])
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    classifier = transformers.AutoModelForSequenceClassification
    make_tiny(folder / JUDGE, "llama", classifier, id2label=labels)
    make_tiny(folder / EMBEDDER, "llama", transformers.AutoModel)
    make_tiny(folder / "experts", "qwen3-moe")
    for name in (POLICY, JUDGE, EMBEDDER, "experts"):
        make_tokenizer(folder / name).save_pretrained(folder / name)
    make_tiny_vision(folder / "vision", "llava")
    (folder / "head").mkdir()
    Head(tiny.model).save(folder / "head")
    for name, kind in (("math", "all"), ("code", "qv")):
        adapted(tiny, kind).model.save_pretrained(folder / "adapters" / name)
    FIRST.save(folder / "cat.png")
    (folder / "my_module.py").write_text("def ban(logits, params):\n    return logits\n")
    return tiny


class Prelude:
    """Each public attribute is a name that an example may use without defining it."""

    base64, math, np, PIL = base64, math, np, PIL
    peft, torch, transformers = peft, torch, transformers
    sidecar, lang = sidecar, lang
    GRPOTrainer, make_rollout_func = trl.GRPOTrainer, staticmethod(make_rollout_func)

    name = model = model_path = base_path = POLICY
    reward_model, head, png = JUDGE, "head", as_png(FIRST)
    prompt, first, second, third, question, tool_result = QUESTIONS[:6]
    prompts, params = QUESTIONS[:2], GREEDY
    loader, reward_funcs = [prompts, prompts], [reward]
    dataset = datasets.Dataset.from_dict({"prompt": QUESTIONS})

    def __init__(self, tiny, serve):
        self._tiny, self._serve = tiny, serve

    def run(self, block):
        tree = ast.increment_lineno(ast.parse(block.code), block.line - 1)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = self._localized(node.value)
        code = compile(tree, block.page, "exec")
        names = {} if block.is_whole_program else _Names(self)
        exec(code, names)
        return names

    def _localized(self, text):
        if text.startswith(_SERVER):
            return text.replace(_SERVER, self._server.url)
        is_elsewhere = _ELSEWHERE.fullmatch(text) and not Path(text).exists()
        assert text in STAND_INS or not is_elsewhere, f"{text!r} needs an entry in STAND_INS"
        return STAND_INS.get(text, text)

    @cached_property
    def _server(self):
        return self._serve(POLICY)

    @cached_property
    def engine(self):
        return sidecar.Engine(self.name)

    @property
    def reference(self):
        return self.engine

    @cached_property
    def policy(self):
        return copy.deepcopy(self._tiny.model)

    @cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(POLICY)

    @property
    def buckets(self):
        tensors = [*self.policy.state_dict().items()]
        return [tensors[:5], tensors[5:]]

    @property
    def head_module(self):
        return Head(self.policy)

    @property
    def rollouts(self):
        return self.engine.generate(self.prompts, self.params)

    @property
    def config(self):
        return trl.GRPOConfig(
            "trained", max_steps=1, per_device_train_batch_size=2, num_generations=2,
            max_completion_length=4, bf16=False, use_cpu=True, report_to="none", save_strategy="no",
        )  # fmt: skip

    @cached_property
    def trainer(self):
        return trl.GRPOTrainer(self.name, self.reward_funcs, self.config, self.dataset)

    @property
    def s(self):
        return lang.function(lambda s: None).run(backend=self.engine)

    @property
    def with_a_tool(self):
        return lang.function(lambda s, prompt: s.user(prompt))

    @staticmethod
    async def search(query):
        return query[::-1]

    @staticmethod
    def train(policy, rollouts=()):
        for parameter in policy.parameters():
            parameter.data *= 1.01


class _Lora(Prelude):
    @cached_property
    def policy(self):
        return adapted(self._tiny).model


class _Experts(Prelude):
    num_layers, experts_per_token = 2, 2

    @cached_property
    def engine(self):
        return sidecar.Engine("experts", enable_return_routed_experts=True)


class _Vision(Prelude):
    model_path = "vision"


_BY_CODE = {
    "peft.get_peft_model_state_dict": _Lora,
    "return_routed_experts=True": _Experts,
    "image_data=": _Vision,
}


def prelude_for(block):
    return next((kind for mark, kind in _BY_CODE.items() if mark in block.code), Prelude)


class _Names(dict):
    """An example's globals. What it has not defined comes from the prelude, when first used."""

    def __init__(self, prelude):
        self._prelude = prelude

    def __missing__(self, name):
        if hasattr(builtins, name) or not hasattr(type(self._prelude), name):
            raise KeyError(name)
        return getattr(self._prelude, name)
