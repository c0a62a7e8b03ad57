"""Reasoning and tools in chat, `/v1/responses` and `/v1/messages`, through the official clients."""

import json

import agents
import anthropic
import msgspec
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from sidecar.server.anthropic.body import CountBody
from sidecar.server.openai import response_store
from sidecar.server.openai.chat_plan import ChatPlan
from sidecar.server.openai.template import ChatTemplate
from tests.server.agents.scripted import ASK, PARAMETERS, TOOLS, call, thought
from tests.text.templates import published_template

pytestmark = pytest.mark.xdist_group("agents")

FUNCTION = {"name": "add", "description": "Adds.", "parameters": PARAMETERS}
RESPONSE_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGE_TOOLS = [{"name": "add", "description": "Adds.", "input_schema": PARAMETERS}]
ANSWER = f"{thought('Hm é')}So.\n{call(n=1)}"
SEPARATE = {"separate_reasoning": True}


def prompt_after_the_call(server, result):
    function = {"name": "add", "arguments": {"n": 1}}
    answer = {"role": "assistant", "content": "So.", "reasoning_content": "Hm é"}
    messages = [
        {"role": "system", "content": "A\n\nB"}, *ASK,
        answer | {"tool_calls": [{"function": function}]}, {"role": "tool", "content": result},
    ]  # fmt: skip
    return server.rendered(messages, tools=[{"type": "function", "function": FUNCTION}])


def chat(client, **arguments):
    return client.chat.completions.create(model="x", messages=ASK, **arguments)


def test_chat_separates_reasoning_when_asked(server, client):
    text = f"{thought('Hm é')}So."
    (ids, *_) = server.will_say(*[text] * 4)
    assert chat(client).choices[0].message.content == text
    reply = chat(client, extra_body=SEPARATE)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (
        "Hm é",
        "So.",
    )
    num_thought = ids.index(server.tokenizer.convert_tokens_to_ids("</think>")) + 1
    assert reply.usage.completion_tokens_details.reasoning_tokens == num_thought
    for is_streamed, expected in ((True, ["H", "m", " é"]), (False, ["Hm é"])):
        chunks = chat(client, stream=True, extra_body=SEPARATE | {"stream_reasoning": is_streamed})
        deltas = [each.choices[0].delta.to_dict() for each in chunks]
        assert [x["reasoning_content"] for x in deltas if "reasoning_content" in x] == expected
        assert "".join(each["content"] or "" for each in deltas) == "So."


def test_a_schema_binds_behind_the_reasoning_and_effort_turns_that_off(server, client):
    server.will_say(f"{thought('Hm')}{{}}")
    reply = chat(client, response_format={"type": "json_object"}, extra_body=SEPARATE)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == (
        "Hm",
        "{}",
    )
    chat(client, reasoning_effort="none", max_tokens=0)
    assert server.last_prompt == server.rendered(ASK, enable_thinking=False)


def test_strict_holds_a_call_that_the_model_chose_to_make(server, client):
    bias = {server.tokenizer.convert_tokens_to_ids("<tool_call>"): 100}
    arguments = {"logit_bias": bias, "parallel_tool_calls": False, "max_tokens": 50}
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    (made,) = chat(client, tools=tools, **arguments).choices[0].message.tool_calls
    assert json.loads(made.function.arguments) in ({"n": 1}, {"n": 2})
    assert not chat(client, tools=TOOLS, **arguments).choices[0].message.tool_calls
    server.will_say("No <call>.")
    assert chat(client, tools=tools).choices[0].message.content == "No <call>."


def outline(response):
    def of(item):
        return (item.name, item.arguments) if hasattr(item, "name") else item.content[0].text

    return [(item.type, of(item)) for item in response.output], response.status


def test_a_response_streams_is_stored_and_goes_on(server, client):
    server.will_say(ANSWER, ANSWER)
    first = [{"role": "developer", "content": "B"}, *ASK]
    arguments = {"model": "x", "tools": RESPONSE_TOOLS, "instructions": "A"}
    whole = client.responses.create(input=first, **arguments)
    type(whole).model_validate(whole.to_dict())
    items = [("reasoning", "Hm é"), ("message", "So."), ("function_call", ("add", '{"n": 1}'))]
    events = [*client.responses.create(input=first, stream=True, **arguments)]
    for number, event in enumerate(events):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        assert event.sequence_number == number
    assert outline(whole) == outline(events[-1].response) == (items, "completed")
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == "So."
    assert client.responses.retrieve(whole.id) == whole

    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "2"}
    for given in (
        {"input": [result], "previous_response_id": whole.id},
        {"input": [*first, *(each.model_dump() for each in whole.output), result]},
    ):
        server.will_say("It is 2.")
        with client.responses.stream(max_output_tokens=2, **arguments, **given) as stream:
            *_, last = stream
        assert outline(last.response) == ([("message", "It")], "incomplete")
        assert server.last_prompt == prompt_after_the_call(server, "2")


def test_the_store_forgets_the_least_used_and_says_so(client, monkeypatch):
    def create(**arguments):
        return client.responses.create(model="x", input="a", max_output_tokens=0, **arguments).id

    monkeypatch.setattr(response_store, "MAX_RESPONSES", 3)
    first, second, deleted, unstored = create(), create(), create(), create(store=False)
    child = create(previous_response_id=first)
    client.responses.delete(deleted)
    create(previous_response_id=child)
    for gone in (second, deleted, unstored):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            create(previous_response_id=gone)
    monkeypatch.setattr(response_store, "MAX_BYTES", 1000)
    create()
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(child)


class Sum(pydantic.BaseModel):
    total: int


@agents.function_tool
def add(n: int) -> int:
    """Adds one."""
    return n + 1


@pytest.mark.parametrize("use_responses, is_streamed", [(True, False), (True, True), (False, True)])
def test_agents_hand_off_call_a_strict_tool_and_give_a_typed_result(
    server, run, use_responses, is_streamed
):
    adder = agents.Agent("adder", tools=[add], output_type=Sum)
    first = agents.Agent("first", instructions="Ask.", handoffs=[adder])
    server.will_say(call("transfer_to_adder"), call(n=41), '{"total": 42}')

    async def ask():
        config = server.run_config(use_responses=use_responses)
        if not is_streamed:
            return await agents.Runner.run(first, "Hi", run_config=config)
        result = agents.Runner.run_streamed(first, "Hi", run_config=config)
        assert [each async for each in result.stream_events()]
        return result

    assert run(ask()).final_output == Sum(total=42)
    assert "<tool_response>\n42\n" in server.last_prompt


def test_a_message_streams_and_goes_on(server, claude):
    server.will_say(ANSWER, ANSWER)
    system = [
        {"type": "text", "text": each, "cache_control": {"type": "ephemeral"}} for each in "AB"
    ]
    prompt = {"model": "x", "tools": MESSAGE_TOOLS, "system": system}
    whole = claude.messages.create(messages=ASK, max_tokens=99, **prompt)
    type(whole).model_validate(whole.to_dict())
    with claude.messages.stream(messages=ASK, max_tokens=99, **prompt) as stream:
        streamed = stream.get_final_message()
    num_tokens = claude.messages.count_tokens(messages=ASK, **prompt).input_tokens
    assert num_tokens == len(server.prompts[-1])
    for reply in (whole, streamed):
        thinking, text, use = reply.content
        assert (thinking.thinking, text.text, use.name, use.input) == (
            "Hm é",
            "So.",
            "add",
            {"n": 1},
        )
        assert (reply.stop_reason, reply.usage.input_tokens) == ("tool_use", num_tokens)
        assert thinking.signature
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "2", "is_error": True}
        turns = [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        last = claude.messages.create(messages=ASK + turns, max_tokens=1, **prompt)
        assert (last.stop_reason, last.usage.output_tokens) == ("max_tokens", 1)
        assert server.last_prompt == prompt_after_the_call(server, "Error: 2")


def test_a_messages_options_take_effect(server, claude):
    def create(messages=ASK, **arguments):
        return claude.messages.create(model="x", messages=messages, max_tokens=60, **arguments)

    server.will_say(" two. Three")
    reply = create([*ASK, {"role": "assistant", "content": "One"}], stop_sequences=["."])
    assert server.last_prompt.endswith("One") and reply.content[0].text == " two"
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ".")
    server.will_say(thought("Too long"))
    thinking = create(thinking={"type": "enabled", "budget_tokens": 4}).content[0].thinking
    assert thinking == "Too"
    off = {"type": "disabled"}
    form = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    assert create(thinking=off, output_config=form).content[-1].text.strip() == "[1]"
    assert server.last_prompt == server.rendered(ASK, enable_thinking=False)
    forced = create(thinking=off, tools=MESSAGE_TOOLS, tool_choice={"type": "tool", "name": "add"})
    assert forced.content[-1].input in ({"n": 1}, {"n": 2})


def test_text_behind_a_call_is_streamed_as_it_is_sent_whole(server, client, claude):
    server.will_say(*['A<tool_call>{"name":"add"}</tool_call>B'] * 4)
    given = {"model": "x", "input": "a", "tools": RESPONSE_TOOLS}
    *_, last = client.responses.create(stream=True, **given)
    assert outline(last.response) == outline(client.responses.create(**given))
    given = {"model": "x", "messages": ASK, "max_tokens": 99, "tools": MESSAGE_TOOLS}
    with claude.messages.stream(**given) as stream:
        replies = stream.get_final_message(), claude.messages.create(**given)
    for text, use in (each.content for each in replies):
        assert (text.text, use.input) == ("AB", {})


def test_the_texts_of_a_tools_result_do_not_run_together(server, client, claude):
    def texts(kind):
        return [{"type": kind, "text": each} for each in "12"]

    result = {"role": "tool", "content": texts("text")}
    client.chat.completions.create(model="x", messages=[result], max_tokens=0)
    assert "\n1\n2\n" in server.last_prompt
    result = {"type": "function_call_output", "call_id": "a", "output": texts("input_text")}
    client.responses.create(model="x", input=[result], max_output_tokens=0)
    assert "\n1\n2\n" in server.last_prompt
    result = {"type": "tool_result", "tool_use_id": "a", "content": texts("text"), "is_error": True}
    claude.messages.create(model="x", messages=user(result), max_tokens=0)
    assert "\nError: 1\n2\n" in server.last_prompt


def test_a_conversation_beyond_the_context_is_counted(server, claude):
    messages = [{"role": "user", "content": "a" * 3000}]
    count = claude.messages.count_tokens(model="x", messages=messages).input_tokens
    assert count == len(server.tokenizer.encode(server.rendered(messages)))


@pytest.mark.parametrize(
    "name, on, off",
    [
        ("qwen3_8", {}, {"enable_thinking": False}), ("gptoss", {}, {"reasoning_effort": "low"}),
        ("glm5_3", {}, {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, {}),
    ],
)  # fmt: skip
def test_thinking_is_switched_as_the_template_spells_it(server, name, on, off):
    file = published_template(name)
    template = ChatTemplate(server.service.files.tokenizer, str(file), None)
    for kind, variables in (("adaptive", on), ("disabled", off)):
        body = msgspec.convert({"messages": ASK, "thinking": {"type": kind}}, CountBody).as_chat()
        expected = server.rendered(ASK, chat_template=file.read_text(), **variables)
        assert ChatPlan(template, body).prompt.text == expected


def test_anthropics_client_gets_its_own_errors(server, claude):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        server.anthropic(api_key="wrong").messages.create(model="x", messages=ASK, max_tokens=1)
    assert (caught.value.body["type"], caught.value.type) == ("error", "authentication_error")


def test_an_abort_is_an_error_and_no_short_answer(server, client, claude):
    server.pause_generation("in_place")
    try:
        response = client.responses.create(model="x", input="a", stream=True)
        message = claude.messages.create(model="x", messages=ASK, max_tokens=9, stream=True)
        assert server.abort_request(abort_all=True) == 2
    finally:
        server.continue_generation()
    for stream, error in ((response, openai.APIError), (message, anthropic.APIStatusError)):
        with pytest.raises(error, match="aborted"):
            list(stream)


def user(*blocks):
    return [{"role": "user", "content": [*blocks]}]


BAD_SCHEMA = {"type": "object", "properties": {"n": {"type": "nope"}}}
BAD_RESPONSES = [
    {"input": []}, {"input": 1}, {"input": [{"type": "item_reference", "id": "a"}]},
    {"input": user({"type": "input_file"})}, {"input": "x" * 3000},
    {"input": user({"type": "input_image", "image_url": "data:image/png;base64,"})},
    {"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "["}]},
    {"tools": [{"type": "web_search"}]}, {"tools": "add"}, {"tool_choice": "required"},
    {"tools": [{"type": "function", "name": "f", "strict": True, "parameters": BAD_SCHEMA}]},
    {"text": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}}, {"background": True},
    {"max_output_tokens": -1}, {"temperature": -1}, {"truncation": "auto"}, {"inptu": "a"},
    {"reasoning": {"effort": "some"}}, {"include": ["message.output_text.logprobs"]},
    {"conversation": "a"},
]  # fmt: skip
BAD_MESSAGES = [
    {"messages": []}, {"messages": user({"type": "document"})}, {"max_tokens": None},
    {"messages": user({"type": "tool_use", "id": "a", "name": "f", "input": {}})},
    {"messages": user({"type": "image", "source": {"type": "url", "url": "a"}})},
    {"system": [{"type": "image"}]}, {"tools": [{"type": "bash_20250124", "name": "bash"}]},
    {"tool_choice": {"type": "tool", "name": "f"}}, {"stop_sequences": [""]}, {"top_k": 0},
    {"thinking": {"type": "enabled", "budget_tokens": 0}}, {"container": "a"},
    {"output_config": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}},
]  # fmt: skip


@pytest.mark.parametrize("given", BAD_RESPONSES, ids=lambda given: next(iter(given)))
def test_a_bad_response_names_its_field(client, given):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="x", input="a", stream=True, extra_body=given)
    assert caught.value.param == next(iter(given))
    assert caught.value.param in caught.value.body["message"]


@pytest.mark.parametrize("given", BAD_MESSAGES, ids=lambda given: next(iter(given)))
def test_a_bad_message_names_its_field(claude, given):
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(model="x", messages=ASK, max_tokens=1, extra_body=given)
    error = caught.value.body["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", next(iter(given)))
    assert error["param"] in error["message"]
