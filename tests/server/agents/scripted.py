"""A tiny model with Qwen3's template, whose next answers a test may dictate."""

import json
import math
from collections import deque

import agents
import anthropic
import msgspec
import openai
import transformers

from tests.server.threaded import ThreadedServer
from tests.text.templates import published_template
from tests.tiny import SMALL, make_tiny, save_byte_tokenizer

agents.set_tracing_disabled(True)  # or each run would be sent to OpenAI

KEY = "secret"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WORD = "zz"  # one token, which an answer spells as two, so that tokenizing again gives other ids
ASK = [{"role": "user", "content": "Hi"}]
PARAMETERS = {
    "type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"],
    "additionalProperties": False,
}  # fmt: skip
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def dictate(logits, params):
    for row, each in zip(logits, params, strict=True):
        row.fill_(-math.inf)[each["ids"][len(each["__req__"].output_ids)]] = 0
    return logits


def make_model(path):
    save_byte_tokenizer(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens([*MARKERS, WORD])
    # Without its instructions, which take a token for each byte.
    source = published_template("qwen3").read_text()
    tokenizer.chat_template = "\n".join(x for x in source.split("\n") if "XML tags" not in x)
    tokenizer.save_pretrained(path)
    sizes = {"vocab_size": 272, "max_position_embeddings": 2048}
    return make_tiny(path, "qwen3", eos_token_id=tokenizer.eos_token_id, **sizes)


class ScriptedServer(ThreadedServer):
    """The engine samples as ever, but for a processor. So logprobs are still the model's own."""

    def __init__(self, tiny, **arguments):
        processors = {"dictate": f"{__name__}:dictate"}
        super().__init__(
            tiny.path, **SMALL | arguments, api_key=KEY, custom_logit_processors=processors
        )
        self.tokenizer, self.script, self.prompts = self.get_tokenizer(), deque(), []
        prepare = self.service.frontend.prepare

        def prepare_scripted(given, *rest):
            self.prompts.append(given.input_ids)
            if self.script:
                params = given.sampling_params | {"custom_params": {"ids": self.script.popleft()}}
                given = msgspec.structs.replace(
                    given, sampling_params=params, custom_logit_processor="dictate"
                )
            return prepare(given, *rest)

        self.service.frontend.prepare = prepare_scripted

    def will_say(self, *texts):
        """Returns the ids of each."""
        said = []
        for text in texts:
            pieces = text.replace(WORD, "\0".join(WORD)).split("\0")
            ids = [token for each in pieces for token in self.tokenizer.encode(each)]
            said.append([*ids, self.tokenizer.eos_token_id])
        self.script += [each + each[-1:] for each in said]  # a step may run before the end is seen
        return said

    @property
    def last_prompt(self):
        return self.tokenizer.decode(self.prompts[-1])

    def rendered(self, messages, **arguments):
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **arguments
        )

    def openai(self, episode=None):
        return openai.OpenAI(**self._for_openai(episode), max_retries=0)

    def anthropic(self, episode=None, api_key=KEY):
        url, key = (episode.anthropic_base_url, "none") if episode else (self.url, api_key)
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)

    def run_config(self, episode=None, use_responses=True):
        provider = agents.OpenAIProvider(**self._for_openai(episode), use_responses=use_responses)
        return agents.RunConfig(model_provider=provider)

    def _for_openai(self, episode):
        """An episode's agent does not get the key."""
        url, key = (episode.openai_base_url, "none") if episode else (f"{self.url}/v1", KEY)
        return {"base_url": url, "api_key": key}
