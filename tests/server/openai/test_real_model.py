"""The official client against a server process on a trained model, held to transformers."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers

import sidecar
from tests.server.openai.calls import ASK, IDS, QUIET, connect, finished, records, start_batch
from tests.tiny import SMALL, Tiny

pytestmark = [pytest.mark.network, pytest.mark.xdist_group("openai"), QUIET]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    files = tmp_path_factory.mktemp("files")
    with (
        sidecar.Runtime(SMOLLM2, **SMALL, file_storage_path=files) as server,
        connect(server) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def smol():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return Tiny(model.eval(), SMOLLM2)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM2)


def chat(client, messages=ASK, **arguments):
    arguments = {"model": "default", "temperature": 0} | arguments
    return client.chat.completions.create(messages=messages, **arguments)


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (SMOLLM2, 8192)
    assert client.models.retrieve(SMOLLM2) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")


def test_chat_runs_to_its_end_as_transformers_would(client, smol, tokenizer):
    reply = chat(client, logprobs=True, top_logprobs=3, extra_body=IDS)
    type(reply).model_validate(reply.to_dict())
    (choice,) = reply.choices
    prompt, output = choice.prompt_token_ids, choice.token_ids
    assert prompt == tokenizer.apply_chat_template(ASK, add_generation_prompt=True)["input_ids"]
    assert choice.message.content == tokenizer.decode(output[:-1])
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(output))
    expected = smol.output_logprobs({"prompt_ids": prompt, "output_ids": output}).topk(3)
    for entry, values, ids in zip(choice.logprobs.content, *expected, strict=True):
        top = entry.top_logprobs
        assert [each.token for each in top] == [tokenizer.decode([each]) for each in ids.tolist()]
        assert [each.logprob for each in top] == pytest.approx(values.tolist(), abs=1e-3)
        assert (entry.token, entry.logprob) == (top[0].token, pytest.approx(top[0].logprob))


def test_a_chat_stream_adds_up_to_the_whole_reply(client):
    arguments = {"n": 2, "seed": 5, "temperature": 1.5, "max_tokens": 6, "logprobs": True}
    whole = chat(client, **arguments)
    with client.chat.completions.stream(
        model="default", messages=ASK, stream_options={"include_usage": True}, **arguments
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def outline(reply):
        return [
            (each.message.content, each.finish_reason, [row.bytes for row in each.logprobs.content])
            for each in reply.choices
        ]

    assert outline(streamed) == outline(whole) and outline(whole)[0] != outline(whole)[1]
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_a_final_message_is_continued(client, tokenizer):
    messages = [*ASK, {"role": "assistant", "content": "The capital of France is"}]
    extra = IDS | {"continue_final_message": True}
    (choice,) = chat(client, messages, max_completion_tokens=1, extra_body=extra).choices
    expected = tokenizer.apply_chat_template(messages, continue_final_message=True)
    assert choice.prompt_token_ids == expected["input_ids"]
    assert (choice.message.content, choice.finish_reason) == (" Paris", "length")


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(client, smol, tokenizer, max_tokens):
    text = "Snow is 雪 in<|im_end|> Japanese"
    (choice,) = client.completions.create(
        model="default", prompt=text, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0,
        extra_body=IDS,
    ).choices  # fmt: skip
    encoded, rows = tokenizer(text, return_offsets_mapping=True), choice.logprobs
    ids = encoded.input_ids + choice.token_ids
    assert len(choice.token_ids) == max_tokens and choice.text == tokenizer.decode(ids)
    expected = smol.logits(ids).log_softmax(1)[:-1]
    assert rows.token_logprobs[0] is None and rows.top_logprobs[0] is None
    chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert rows.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
    best = [max(each.values()) for each in rows.top_logprobs[1:]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
    offsets = tokenizer(choice.text, return_offsets_mapping=True).offset_mapping
    assert rows.text_offset == [start for start, _ in offsets]


def test_completions_stream_stop_and_take_a_bias(client, tokenizer):
    def complete(**arguments):
        prompt = "The capital of France is"
        return client.completions.create(model="x", prompt=prompt, temperature=0, **arguments)

    assert "".join(each.choices[0].text for each in complete(stop="is.", stream=True)) == " Par"
    (rome,) = tokenizer.encode(" Rome")
    assert complete(max_tokens=2, logit_bias={str(rome): 100}).choices[0].text == " Rome Rome"


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]


class Trip(pydantic.BaseModel):
    to: City


def test_constrained_outputs(client):
    arguments = {"model": "default", "messages": ASK, "seed": 1, "max_tokens": 30}
    message = client.chat.completions.parse(response_format=Trip, **arguments).choices[0].message
    jsonschema.validate(json.loads(message.content), Trip.model_json_schema())
    assert message.parsed.to.name in ("Paris", "Rome")
    pattern = r"[0-9]{2}-(red|blue)"
    for choice in chat(client, n=2, temperature=1, extra_body={"regex": pattern}).choices:
        assert re.fullmatch(pattern, choice.message.content)


def test_a_named_tool_is_called_though_the_template_has_no_tools(client):
    tools, named = [openai.pydantic_function_tool(Trip)], {"name": "Trip"}
    raw = client.chat.completions.with_raw_response.create(
        model="default", messages=ASK, tools=tools, seed=1,
        tool_choice={"type": "function", "function": named},
    )  # fmt: skip
    assert "does not show tools" in raw.headers["sidecar-warnings"]
    (choice,) = raw.parse().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), Trip.model_json_schema())
    other = {"type": "function", "function": {"name": "other"}}
    with pytest.raises(openai.BadRequestError, match="cannot choose"):
        chat(client, tools=[*tools, other], tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="would leave their tool_calls out"):
        chat(client, [*ASK, choice.message])
    with pytest.raises(openai.BadRequestError, match="tools: the model's format"):
        chat(client, tools=[{"type": "function", "function": named}])


def test_a_batch_of_chats(client):
    good = {"messages": ASK, "max_tokens": 3, "temperature": 0}
    batch = start_batch(client, "/v1/chat/completions", [good, good | {"top_p": 7}, good])
    batch = finished(client, batch)
    type(batch).model_validate(batch.to_dict())
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 2, "failed": 1}
    texts = {
        index: each["response"]["body"]["choices"][0]["message"]["content"]
        for index, each in records(client, batch.output_file_id).items()
    }
    assert texts == dict.fromkeys([0, 2], chat(client, **good).choices[0].message.content)
    error = records(client, batch.error_file_id)[1]["error"]
    assert (error["line"], error["param"]) == (3, "top_p")
    assert [each.id for each in client.batches.list()] == [batch.id]
    assert len(client.files.list(purpose="batch_output").data) == 2


def test_a_language_model_gives_no_embeddings(client):
    with pytest.raises(openai.BadRequestError, match="is_embedding=True"):
        client.embeddings.create(model="default", input="text")
