"""What follows a sample in the next prompt, for each family's published template."""

import msgspec
import pytest

from sidecar.server.episodes.history import text_after
from sidecar.server.openai.chat_body import ChatBody
from sidecar.server.openai.chat_plan import ChatPlan
from sidecar.server.openai.template import ChatTemplate
from tests.server.agents.scripted import ASK
from tests.server.agents.test_apis import FUNCTION
from tests.text.templates import published_template

pytestmark = pytest.mark.xdist_group("agents")

END, DEEPSEEK_END = "<|im_end|>", "<｜end▁of▁sentence｜>"
CALL = {"id": "abcDEF123", "function": {"name": "add", "arguments": '{"n": 1}'}}
RESULT = {"role": "tool", "tool_call_id": "abcDEF123", "content": "Result"}
AGAIN = {"role": "user", "content": "Again"}
THINKS = {"reasoning_content": "Thought"}


@pytest.mark.parametrize(
    "name, answer, reply, stop, is_carried",
    [
        ("qwen2_5", {}, RESULT, END, True), ("qwen2_5", {}, AGAIN, END, True),
        ("qwen2_5", {}, RESULT, "<|endoftext|>", False),
        ("qwen3_5_think", THINKS, RESULT, END, True), ("qwen3_5_think", THINKS, AGAIN, END, False),
        ("glm4moe", THINKS, RESULT, "<|observation|>", True),
        ("glm4moe", {}, AGAIN, "<|user|>", True), ("glm4_7", {}, RESULT, "<|user|>", False),
        ("deepseekv4_1_flash", THINKS, RESULT, DEEPSEEK_END, True),
        ("deepseekv4_1_flash", THINKS, AGAIN, DEEPSEEK_END, True),
        ("gptoss", THINKS, RESULT, "<|call|>", True), ("gptoss", {}, AGAIN, "<|return|>", False),
        ("llama3_1", {}, RESULT, "<|eot_id|>", True),
        ("mistral_medium_3_5", {}, RESULT, END, True),
        ("mistral_nemo", {}, AGAIN, END, False),  # which moves the tools to the last question
    ],
)  # fmt: skip
def test_a_sample_and_what_follows_it_are_the_prompt(server, name, answer, reply, stop, is_carried):
    def prompt_of(messages):
        given = {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        body = msgspec.convert(given, ChatBody)
        return ChatPlan(template, body).prompt, body.messages

    template = ChatTemplate(server.service.files.tokenizer, str(published_template(name)), None)
    said = {"tool_calls": [CALL]} if reply is RESULT else {"content": "Answer"}
    prompt, messages = prompt_of([*ASK, {"role": "assistant"} | said | answer, reply])
    text = text_after(prompt, messages, 1, stop)
    assert (text is not None) == is_carried
    if is_carried:
        sample = prompt.text.removeprefix(prompt_of(ASK)[0].text).partition(stop)[0]
        assert prompt_of(ASK)[0].text + sample + stop + text == prompt.text
