"""The pieces of the OpenAI API that need no server."""

import json

import jsonschema
import msgspec
import pytest
import tokenizers
import transformers
from llguidance import LLMatcher, LLTokenizer

from sidecar.errors import ConfigError, RequestError
from sidecar.server.openai.messages import Message
from sidecar.server.openai.template import ChatTemplate
from sidecar.server.openai.tokens import Offsets, Spellings
from sidecar.server.openai.tools import Function, schema_of_calls
from sidecar.text.tokenizer import Tokenizer
from sidecar.text.tool_calls import ToolCallParser
from sidecar.text.tool_formats import LLAMA3
from tests.text.templates import published_template
from tests.tiny import VOCAB, save_byte_tokenizer

ASK = {"role": "user", "content": "{{ 7 * 7 }} {% raw %}"}
TOOLS = [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "add"}}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_byte_tokenizer(path := tmp_path_factory.mktemp("bytes"))
    return Tokenizer(str(path), None, False)


def render(template, messages, tools=None, /, **variables):
    return template.render(msgspec.convert(messages, list[Message]), tools, False, variables)


def calling(arguments):
    call = {"id": "abcDEF123", "type": "function"}
    call["function"] = {"name": "add", "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral_medium_3_5"])
def test_published_templates_render_calls_that_parse_again(tokenizer, name):
    file, arguments = published_template(name), {"a": "é\n", "b": [1]}
    template = ChatTemplate(tokenizer, str(file), None)
    result = {"role": "tool", "content": "3", "tool_call_id": "abcDEF123"}
    text = render(
        template, [ASK, calling(json.dumps(arguments)) | {"content": None}, result], TOOLS
    )
    assert text == tokenizer.for_callers.apply_chat_template(
        [ASK, calling(arguments), result], TOOLS, chat_template=file.read_text(), tokenize=False,
        add_generation_prompt=True,
    )  # fmt: skip
    assert ASK["content"] in text
    turn = text.removeprefix(render(template, [ASK], TOOLS))
    _, calls = ToolCallParser(template.tool_format(), {"add"}).feed(turn, True)
    assert [(each.name, json.loads(each.arguments)) for each in calls] == [("add", arguments)]


@pytest.mark.parametrize("arguments", ["{", "[1]", '{"a": "\\ud800"}'])
def test_earlier_arguments_must_be_a_json_object(tokenizer, arguments):
    template = ChatTemplate(tokenizer, str(published_template("qwen2_5")), None)
    with pytest.raises(RequestError, match="messages: the arguments string of a call of 'add'"):
        render(template, [ASK, calling(arguments)])


def test_variables_reach_the_template_and_never_replace_it(tokenizer):
    template = ChatTemplate(tokenizer, str(published_template("qwen3")), "llama3")
    assert template.tool_format() is LLAMA3
    assert render(template, [ASK], enable_thinking=False).endswith("</think>\n\n")
    for name in ("enable_thinkng", "thinking"):
        with pytest.raises(
            RequestError, match=f"not read '{name}'; did you mean 'enable_thinking'"
        ):
            render(template, [ASK], **{name: False})
    never_thinks = ChatTemplate(tokenizer, str(published_template("qwen2_5")), None)
    assert render(never_thinks, [ASK], enable_thinking=False) == render(never_thinks, [ASK])
    for name in ("chat_template", "tokenize", "messages", "tools"):
        with pytest.raises(RequestError, match=f"chat_template_kwargs: '{name}'"):
            render(template, [ASK], **{name: "{{ 1 }}"})


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff messages", b"{% for m in messages %}", b"{{ messages | nope }}"]
)
def test_a_bad_template_file_stops_the_start(tokenizer, tmp_path, content):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(ConfigError, match=r"chat_template file .*chat\.jinja"):
        ChatTemplate(tokenizer, str(tmp_path / "chat.jinja"), None)


def test_a_template_may_refuse_messages(tokenizer, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("{{ raise_exception('no ' + messages[0].role) }}")
    with pytest.raises(RequestError, match="messages: .* no user"):
        render(ChatTemplate(tokenizer, str(file), None), [ASK])


def test_chat_needs_a_template_and_a_tokenizer(tokenizer):
    with pytest.raises(RequestError, match="no chat template"):
        render(ChatTemplate(tokenizer, None, None), [ASK])
    with pytest.raises(RequestError, match="no tokenizer"):
        render(ChatTemplate(None, None, None), [ASK])


@pytest.mark.parametrize(
    "arguments", [{"v": 1}, {"v": "x"}, {"v": 1, "next": {"v": 2}}, {"v": 1, "next": {}}, {}]
)
def test_each_tools_references_stay_its_own(arguments):
    def node(kind, link):
        return {"properties": {"v": {"type": kind}, "next": {"$ref": link}}, "required": ["v"]}

    old = {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/N"}
    schemas = {
        "integers": {"$defs": {"N": node("integer", "#/$defs/N")}, "$ref": "#/$defs/N"},
        "strings": {"$defs": {"N": node("string", "#/$defs/N")}, "$ref": "#/$defs/N"},
        "root": node("integer", "#"),
        "old": old | {"definitions": {"N": node("integer", "#/definitions/N")}},
    }
    functions = {name: Function(name, parameters=schema) for name, schema in schemas.items()}
    grammar = LLMatcher.grammar_from_json_schema(schema_of_calls(functions, True))
    for name, schema in schemas.items():
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        assert not matcher.is_error()
        text = json.dumps([{"name": name, "arguments": arguments}])
        is_accepted = matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()
        assert is_accepted == jsonschema.Draft202012Validator(schema).is_valid(arguments)


def test_byte_level_tokens_spell_their_bytes(tokenizer):
    spellings, text = Spellings(tokenizer), "a é\xad\ufffd😀</s>"
    ids = tokenizer.encode([text], None, False)[0].ids
    assert b"".join(map(spellings.bytes_of, ids)) == text.encode()
    assert sorted(map(spellings.bytes_of, range(256))) == [bytes([each]) for each in range(256)]
    assert [spellings.label(each, False) for each in ids[1:3]] == [" ", "bytes:\\xc3"]
    assert spellings.bytes_of(VOCAB - 1) == b""
    assert Offsets(tokenizer, [], False, 10).extend(ids[:5]) == [10, 11, 12, 12, 13]


def test_sentencepiece_tokens_keep_their_space_and_their_bytes(tmp_path):
    pieces = ["▁", "a", "▁a", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, steps = {piece: index for index, piece in enumerate(pieces)}, tokenizers.decoders
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    spellings = Spellings(Tokenizer(str(tmp_path), None, False))
    assert b"".join(map(spellings.bytes_of, core.encode("aé a€").ids)) == " aé a€".encode()
