"""The official client against a tiny model, whose tokens are bytes and whose text is forced."""

import codecs
import json
import re
import time

import httpx
import jsonschema
import openai
import pytest
import transformers

from tests.server.openai.calls import IDS, QUIET, connect, finished, records, start_batch
from tests.server.threaded import ThreadedServer
from tests.tiny import BOS, EOS, SMALL, make_tiny, random_prompt, save_byte_tokenizer, state_of

pytestmark = [pytest.mark.xdist_group("openai_tiny"), QUIET]

TOOL_CALLS = 259  # a special token, as in Mistral's tokenizers
TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{% for message in messages %}{{ message.role }}: {{ message.content }}
{% for call in message.tool_calls or [] %}[TOOL_CALLS]{{ call.id }}{{ call.function.arguments.n }}
{% endfor %}{{ message.tool_call_id }}{% endfor %}{% if add_generation_prompt %}go:{% endif %}"""
ASK = [{"role": "user", "content": "hi"}]
PARAMETERS = {
    "type": "object", "properties": {"n": {"$ref": "#/$defs/N"}}, "required": ["n"],
    "additionalProperties": False, "$defs": {"N": {"enum": [1, 2]}},
}  # fmt: skip
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = '[{"name": "add", "arguments": {"n": 1}}, {"name": "now"}]'
QUEUE = 8


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    tiny = make_tiny(tmp_path_factory.mktemp("openai"), "llama")
    save_byte_tokenizer(tiny.path, adds_bos=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.path)
    tokenizer.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    tokenizer.save_pretrained(tiny.path)
    return tiny


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "chat.jinja"
    file.write_bytes(codecs.BOM_UTF8 + TEMPLATE.replace("\n", "\r\n").encode())
    options = {"chat_template": file, "served_model_name": "tiny", "max_queued_requests": QUEUE}
    with ThreadedServer(tiny.path, **SMALL | options) as server:
        server.update_weights_from_model(tiny.model, weight_version="v7")
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def paused(server):
    server.pause_generation("in_place")
    yield
    server.continue_generation()


def complete(client, prompt="hi", **arguments):
    return client.completions.create(model="default", prompt=prompt, **arguments)


def chat(client, messages=ASK, **arguments):
    return client.chat.completions.create(model="default", messages=messages, **arguments)


def chat_both_ways(client, **arguments):
    """The one choice, which a stream must give too."""
    arguments |= {"model": "default", "messages": ASK, "seed": 3}
    with client.chat.completions.stream(**arguments) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    (whole,) = client.chat.completions.create(**arguments).choices
    assert outline(streamed) == outline(whole)
    return whole


def outline(choice):
    calls = [each.function for each in choice.message.tool_calls or ()]
    return (
        choice.message.content,
        [(each.name, each.arguments) for each in calls],
        choice.finish_reason,
    )


def saying(before, after):
    """A grammar for one text, with the special token within it."""
    return {"ebnf": f"start: {json.dumps(before)} <[{TOOL_CALLS}]> {json.dumps(after)}"}


def await_queue(server, length):
    deadline = time.monotonic() + 30
    while state_of(server)["num_waiting_reqs"] != length:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_template_file_gives_one_bos(client, server):
    parts = [{"type": "text", "text": "{{ 1 + "}, {"type": "text", "text": "1 }}"}]
    messages = [{"role": "developer", "content": "é"}, {"role": "user", "content": parts}]
    reply = chat(client, messages, max_tokens=1, extra_body=IDS)
    ids = reply.choices[0].prompt_token_ids
    assert ids.count(BOS) == 1
    assert server.get_tokenizer().decode(ids) == "<s>system: é\nuser: {{ 1 + 1 }}\ngo:"
    assert (reply.model, reply.metadata) == ("tiny", {"weight_version": "v7"})
    assert reply.choices[0].weight_versions == [{"version": "v7", "start": 0, "end": 1}]


def test_chat_may_fill_the_context(client):
    reply = chat(client, [{"role": "user", "content": "x" * 480}], extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_a_call_comes_back_and_goes_in_again(client, server):
    choice = chat_both_ways(client, tools=TOOLS, extra_body=saying("Hm. ", CALLS))
    assert outline(choice) == ("Hm.", [("add", '{"n": 1}'), ("now", "{}")], "tool_calls")
    first, second = choice.message.tool_calls
    second.id = "call_from_another_server"
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": "="} for each in (first, second)
    ]
    reply = chat(client, [choice.message, *results], tools=TOOLS, max_tokens=0, extra_body=IDS)
    assert re.fullmatch(
        rf"<s>add;now;assistant: Hm.\n\[TOOL_CALLS\]({first.id})1\n\[TOOL_CALLS\](\w{{9}})\n"
        r"tool: =\n\1tool: =\n\2go:",
        server.get_tokenizer().decode(reply.choices[0].prompt_token_ids),
    )


def test_a_call_within_reasoning_that_the_prompt_has_opened_is_content(client):
    def answer(messages, **arguments):
        grammar = saying("", f"{CALLS}</think>")
        return outline(
            chat(client, messages, tools=TOOLS, extra_body=grammar | arguments).choices[0]
        )

    begun = {"role": "assistant", "content": "<think>Hm"}
    assert answer([*ASK, begun], continue_final_message=True)[1:] == ([], "stop")
    assert answer([begun | {"role": "user"}])[2] == "tool_calls"


@pytest.mark.parametrize(
    "arguments, content, reason",
    [
        ({"max_tokens": 12}, f"a[TOOL_CALLS]{CALLS[:10]}", "length"),
        ({"parallel_tool_calls": False}, f"a[TOOL_CALLS]{CALLS}", "stop"),
        ({"tool_choice": "none"}, f"a{CALLS}", "stop"),
    ],
)
def test_what_is_not_a_call_is_content(client, arguments, content, reason):
    choice = chat_both_ways(client, tools=TOOLS, extra_body=saying("a", CALLS), **arguments)
    assert outline(choice) == (content, [], reason)


@pytest.mark.parametrize(
    "arguments, names, counts",
    [
        ({"tool_choice": "required"}, {"add", "now"}, range(1, 20)),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"add", "now"}, [1]),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, {"add"}, [1]),
    ],
)
def test_forced_calls_fit_their_schemas(client, server, arguments, names, counts):
    (closing,) = server.get_tokenizer().encode("]", add_special_tokens=False)
    arguments = arguments | {"logit_bias": {closing: 2}}  # or the list may outgrow the context
    content, calls, reason = outline(chat_both_ways(client, tools=TOOLS, **arguments))
    assert (content, reason) == (None, "tool_calls") and len(calls) in counts
    for name, text in calls:
        assert name in names
        jsonschema.validate(json.loads(text), PARAMETERS if name == "add" else {"const": {}})


def test_json_object_and_an_empty_answer(client, server):
    bias = {str(server.get_tokenizer().convert_tokens_to_ids("}")): 100}
    choice = chat_both_ways(client, response_format={"type": "json_object"}, logit_bias=bias)
    assert json.loads(choice.message.content) == {}
    assert outline(chat_both_ways(client, tools=TOOLS, logit_bias={EOS: 100})) == ("", [], "stop")


def test_logprobs_spell_parts_of_characters(client):
    choice = chat_both_ways(client, logprobs=True, extra_body={"regex": "é雪"})
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes) == "é雪</s>".encode()
    assert (choice.message.content, entries[0].token) == ("é雪", "bytes:\\xc3")


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_completion_stream_adds_up_to_the_whole_reply(client, server, as_ids):
    prompts = ["aé", "b"]
    given = server.get_tokenizer()(prompts).input_ids if as_ids else prompts
    extra = IDS | {"regex": "雪[xyz]{2}", "return_tokens_as_token_ids": True}
    arguments = {"n": 2, "seed": 1, "echo": True, "logprobs": 2, "extra_body": extra}
    whole = complete(client, given, **arguments)
    *chunks, last = complete(
        client, given, stream=True, stream_options={"include_usage": True}, **arguments
    )
    assert (last.choices, last.usage) == ([], whole.usage) and len(chunks) > 4
    assert [each.text[:-2] for each in whole.choices] == ["aé雪", "aé雪", "b雪", "b雪"]
    assert whole.choices[0].logprobs.text_offset == [0, 0, 1, 1, 2, 2, 2, 3, 4, 5]
    for choice in whole.choices:
        parts = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.text for each in parts) == choice.text
        assert [each.finish_reason for each in parts] == [None] * (len(parts) - 1) + ["stop"]
        ids = parts[0].prompt_token_ids + [token for each in parts for token in each.token_ids]
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in ids]
        for key in ("tokens", "text_offset", "token_logprobs"):
            joined = [row for each in parts for row in getattr(each.logprobs, key)]
            assert joined == pytest.approx(getattr(choice.logprobs, key), abs=1e-4)


def test_usage_counts_a_prompt_once(client):
    prompt, extra = random_prompt(70, seed=11), {"ignore_eos": True}
    first, again = (complete(client, prompt, n=3, extra_body=extra).usage for _ in range(2))
    assert (first.prompt_tokens, first.completion_tokens, first.total_tokens) == (70, 48, 118)
    assert first.prompt_tokens_details.cached_tokens == 0
    assert again.prompt_tokens_details.cached_tokens == 64


@pytest.mark.parametrize(
    "given",
    [
        {"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.5}, {"temperature": 0.3}, {"min_tokens": 16},
        {"repetition_penalty": 9}, {"frequency_penalty": -2}, {"presence_penalty": -2},
        {"ignore_eos": True}, {"stop_token_ids": [*range(200)]}, {"no_stop_trim": True},
        {"ignore_eos": True, "skip_special_tokens": False}, {"json_schema": {"type": "boolean"}},
    ],
    ids=lambda given: [*given][-1],
)  # fmt: skip
def test_extras_do_what_the_engines_parameters_do(client, server, given):
    def native(**params):
        params |= {"sampling_seed": 4, "max_new_tokens": 16, "logit_bias": bias, "n": 4}
        return [(each["text"], each["output_ids"]) for each in server.generate("hi", params)]

    bias = {EOS: 4}
    if "no_stop_trim" in given:
        given = given | {"stop": [*"abcdefghijklmnopqrstuvwxyz"]}
    choices = complete(client, seed=4, n=4, logit_bias=bias, extra_body=IDS | given).choices
    params = {key.replace("min_tokens", "min_new_tokens"): value for key, value in given.items()}
    assert [(each.text, each.token_ids) for each in choices] == native(**params) != native()


SHARED_REFUSALS = [
    {"best_of": 2}, {"nonsense": 1}, {"max_tokens": -1}, {"min_tokens": 9, "max_tokens": 1},
    {"n": 0}, {"n": QUEUE + 1}, {"temperature": 10**400}, {"top_k": -2}, {"stop": [""]},
    {"logit_bias": {"x": 1}}, {"logit_bias": {"999": 1}}, {"stop_token_ids": [2**70]}, {"rid": 1},
    {"regex": "("}, {"stream_options": {"include_obfuscation": True}},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "json_object"}, "regex": "a"},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nope"}}}},
]  # fmt: skip
COMPLETION_REFUSALS = [
    {"prompt": []}, {"prompt": ["a", 1]}, {"prompt": [[1], []]}, {"prompt": [999]},
    {"prompt": "x" * 600}, {"suffix": "x"}, {"logprobs": 10**6},
]  # fmt: skip
CHAT_REFUSALS = [
    {"messages": []}, {"messages": [{"role": "user"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    {"messages": [{"role": "user", "content": "x" * 600}]},
    {"messages": [{"role": "user", "content": "x" * 200_000}]},
    {"max_completion_tokens": 1, "max_tokens": 2}, {"top_logprobs": 10**6}, {"store": True},
    {"chat_template": "x"}, {"chat_template_kwargs": {"chat_template": "x"}},
    {"tool_choice": "required"}, {"tools": TOOLS * 2}, {"tools": [{"type": "custom"}]},
    {"tool_choice": {"function": {"name": "other"}}, "tools": TOOLS},
    {"tools": [{"function": {"name": "f", "strict": True}}], "regex": "a"},
    {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"type": "string"}}}]},
    {"reasoning_effort": "some"},
    {"tools": TOOLS, "tool_choice": "required", "regex": "a"},
    {"tools": [{"function": {"name": "f", "parameters": {"$ref": "#/a"}}}],
     "tool_choice": "required"},
    {"skip_special_tokens": True, "tools": TOOLS},
]  # fmt: skip


@pytest.mark.parametrize(
    "send, given",
    [(complete, each) for each in SHARED_REFUSALS + COMPLETION_REFUSALS]
    + [(chat, each) for each in SHARED_REFUSALS + CHAT_REFUSALS],
    ids=lambda value: getattr(value, "__name__", None) or next(iter(value)),
)
def test_a_refusal_names_the_field(client, send, given):
    """It is the first in `given`."""
    with pytest.raises(openai.BadRequestError) as caught:
        send(client, stream=True, extra_body=given)
    assert caught.value.param == next(iter(given))
    assert caught.value.param in caught.value.body["message"]


def test_tools_that_the_template_drops_are_refused(tiny, tmp_path, serve_on_threads):
    (file := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    with (
        connect(serve_on_threads(tiny, chat_template=file, tool_call_parser="qwen25")) as client,
        pytest.raises(openai.BadRequestError, match="tools: the chat template does not show"),
    ):
        chat(client, tools=TOOLS)


def test_a_server_without_a_tokenizer_works_on_ids(tiny, serve_on_threads):
    with connect(serve_on_threads(tiny, skip_tokenizer_init=True)) as client:
        (choice,) = complete(client, [1, 2], logprobs=0, temperature=0, extra_body=IDS).choices
        expected = tiny.output_logprobs({"prompt_ids": [1, 2], "output_ids": choice.token_ids})
        assert choice.logprobs.tokens == [f"token_id:{each}" for each in expected.argmax(1)]
        with pytest.raises(openai.BadRequestError, match="return_token_ids"):
            complete(client, [1, 2])


def test_a_disconnect_ends_its_request(client, server, paused):
    with chat(client, stream=True, n=2):
        await_queue(server, 2)
    await_queue(server, 0)
    with pytest.raises(openai.APITimeoutError):
        complete(client, timeout=0.3)
    await_queue(server, 0)


def test_a_replys_id_aborts_it(client, server, paused):
    stream = chat(client, stream=True)
    assert server.abort_request(next(stream).id) == 1
    assert [each.choices[0].finish_reason for each in stream] == ["abort"]


def test_a_full_queue_refuses_a_request_and_holds_a_batch(client, server, paused):
    bodies = [{"prompt": [index], "max_tokens": 1, "temperature": 0} | IDS for index in range(20)]
    batch = start_batch(client, "/v1/completions", bodies)
    await_queue(server, QUEUE)
    with pytest.raises(openai.InternalServerError, match="503.*max_queued_requests"):
        complete(client)
    server.continue_generation()
    lines = records(client, finished(client, batch).output_file_id)
    prompts = {
        i: each["response"]["body"]["choices"][0]["prompt_token_ids"] for i, each in lines.items()
    }
    assert prompts == {index: [index] for index in range(20)}


def test_cancelling_a_batch_ends_its_requests(client, server, paused):
    batch = start_batch(client, "/v1/completions", [{"prompt": "hi"}] * 3)
    await_queue(server, 3)
    assert finished(client, client.batches.cancel(batch.id)).status == "cancelled"
    await_queue(server, 0)
    assert next(iter(client.batches.list(limit=1))).id == batch.id


def test_files(client, server):
    name, content = "../é.jsonl", bytes(range(256)) * 5000
    files = [client.files.create(file=(name, content[i:]), purpose="batch") for i in range(3)]
    type(files[0]).model_validate(files[0].to_dict())
    assert (files[0].filename, files[0].bytes) == (name, len(content))
    assert client.files.retrieve(files[1].id) == files[1]
    assert client.files.content(files[1].id).content == content[1:]
    assert [*client.files.list(limit=2, order="asc")][-3:] == files
    listed = [each for each in client.files.list(limit=2) if client.files.delete(each.id).deleted]
    assert listed[:3] == files[::-1] and not client.files.list().data
    assert not [*server.service.scratch.rglob("file-*")]
    for call in (client.files.content, client.files.delete, client.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call(files[0].id)


@pytest.mark.parametrize(
    "request_parts, field",
    [
        ({"json": {}}, "file"),
        ({"data": {"file": "text", "purpose": "batch"}}, "file"),
        ({"files": {"file": b""}, "data": {"purpose": "batch"}}, "file"),
        ({"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, "purpose"),
        (
            {"files": {"file": b"x"}, "data": {"expires_after[seconds]": 1}},
            "expires_after[seconds]",
        ),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, None),
    ],
)
def test_a_bad_upload(server, request_parts, field):
    response = httpx.post(f"{server.url}/v1/files", **request_parts)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
