"""Each family's answers: what its own template writes, our grammar allows and our parser reads."""

import functools
import json
import random
from unittest.mock import Mock

import jsonschema
import msgspec
import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.errors import RequestError
from sidecar.server.openai.messages import Message
from sidecar.server.openai.template import ChatTemplate
from sidecar.text import tool_calls
from sidecar.text import tool_formats as formats
from sidecar.text.answer_grammar import AnswerGrammar
from sidecar.text.answers import AnswerForm
from sidecar.text.grammar import GrammarCompiler, named_tokens, next_token_masks
from sidecar.text.tokenizer import Tokenizer
from sidecar.text.tool_formats import HARMONY, Signature
from tests.text.templates import published_template
from tests.tiny import EOS, save_byte_tokenizer

FAMILIES = {
    "qwen3": formats.QWEN, "qwen3_5_think": formats.QWEN_XML, "qwen3_coder": formats.QWEN_XML,
    "glm4moe": formats.GLM45, "glm4_7": formats.GLM47, "deepseekv3_v4": formats.DEEPSEEK_V3,
    "deepseekv3_v5": formats.DEEPSEEK_V31, "deepseekv4_1_flash": formats.DEEPSEEK_V41,
    "gptoss": HARMONY, "llama3_1": formats.LLAMA3, "mistral_medium_3_5": formats.MISTRAL,
}  # fmt: skip
FORMS = [*dict.fromkeys([*FAMILIES.values(), formats.MISTRAL_LIST])]
THINKERS = ("qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "deepseekv4_1_flash", "gptoss")
MARKERS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>",
    "</arg_value>", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>", "<｜tool▁sep｜>", "｜DSML｜", "<|start|>", "<|channel|>", "<|message|>",
    "<|end|>", "<|constrain|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]",
]  # fmt: skip
ENDS = ("<|im_end|>", "<｜end▁of▁sentence｜>", "<|call|>", "<|return|>", "<|eot_id|>", "</s>")
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "A text that may look like a number."},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/Unit"},
        "description": {"type": "integer", "minimum": 1, "maximum": 9},
        "a/b": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
        "short": {"type": "string", "maxLength": 2},
    },
    "required": ["code", "unit", "description"],
    "additionalProperties": False,
    "$defs": {"Unit": {"type": "string", "enum": ["1", "12", "é"]}},
}
ARGUMENTS = {"code": "12", "note": ' a\n"<b>" ', "unit": "1", "description": 3, "a/b": ["é"]}
STRICT = {"put": Signature(PARAMETERS, True), "put_any": Signature({})}
LOOSE = {"put": Signature(PARAMETERS), "put_any": Signature({})}


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """With the markers spelled in bytes, or as tokens of their own."""

    @functools.cache
    def get(has_markers):
        save_byte_tokenizer(path := tmp_path_factory.mktemp("bytes"))
        plain = transformers.AutoTokenizer.from_pretrained(path)
        plain.add_tokens(MARKERS[:8] * has_markers)
        plain.add_tokens(MARKERS[8:] * has_markers, special_tokens=True)
        plain.save_pretrained(path)
        tokenizer = Tokenizer(str(path), None, False)
        return tokenizer, GrammarCompiler(tokenizer, len(plain), [EOS]), named_tokens(plain)

    return get


def parse(answer, *pieces):
    parser = answer.parser()
    results = [parser.feed(piece, False) for piece in pieces] + [parser.feed("", True)]
    reasoning, content, calls = zip(*results, strict=True)
    return "".join(reasoning), "".join(content), sum(calls, [])


def allows(vocabulary, answer, text, must_call=False, schema=None):
    tokenizer, compiler, tokens = vocabulary
    grammar = AnswerGrammar(answer, tokens).text(must_call, schema)
    state = compiler.matcher("ebnf", grammar).state
    return (
        state.consume_tokens(tokenizer.encode([text], None, False)[0].ids) and state.is_accepting()
    )


def written_by(name, tokenizer, message):
    """What a model would sample for `message`, and the form in which a request would read it."""
    template = ChatTemplate(tokenizer, str(published_template(name)), None)
    function = {"name": "put", "description": "Puts.", "parameters": PARAMETERS}
    messages = msgspec.convert([{"role": "user", "content": "Hi"}, message], list[Message])
    tools = [{"type": "function", "function": function}]
    prompt = template.render(messages[:1], tools, False, {})
    whole = template.render(messages, tools, False, {}, False).rstrip()
    assert whole.startswith(prompt) and template.tool_format() is FAMILIES[name]
    text = functools.reduce(str.removesuffix, ENDS, whole[len(prompt) :])
    begun = "<think>" * prompt.rstrip().endswith("<think>")
    return text, AnswerForm(FAMILIES[name], STRICT, True, template.reasoning_opener(), True, begun)


@pytest.mark.parametrize("has_markers", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_is_allowed_and_read(vocabularies, name, has_markers):
    vocabulary, is_single = vocabularies(has_markers), name in ("gptoss", "llama3_1")
    thought = "Is 1 < 2?\nYes." * (name in THINKERS)
    calls = [("put", ARGUMENTS), ("put_any", {"x": [1.5, None], "y": "z"})][: 2 - is_single]

    def write(content, calls):
        listed = [
            {"id": "abcDEF123", "function": {"name": name, "arguments": each}}
            for name, each in calls
        ]
        message = {"role": "assistant", "content": content, "tool_calls": listed}
        return written_by(name, vocabulary[0], message | {"reasoning_content": thought or None})

    said = "" if is_single else "I will."
    text, answer = write(said, calls)
    assert allows(vocabulary, answer, text)
    for functions in (STRICT, LOOSE):
        reasoning, content, found = whole = parse(answer._replace(functions=functions), text)
        assert (reasoning, content) == (thought, said)
        assert [(each.name, json.loads(each.arguments)) for each in found] == calls
        assert parse(answer._replace(functions=functions), *text) == whole
    for wrong in ({"description": 10}, {"unit": "2"}, {"other": 1}):
        assert not allows(vocabulary, answer, write(said, [("put", ARGUMENTS | wrong)])[0])
    assert is_single or not allows(vocabulary, answer._replace(is_parallel=False), text)

    text, _ = write("[1] is it.", [])
    assert parse(answer, text) == parse(answer, *text) == (thought, "[1] is it.", [])
    assert allows(vocabulary, answer, text)
    assert not allows(vocabulary, answer, text, must_call=True)
    assert not allows(vocabulary, answer, text, schema={"type": "array"})
    assert allows(vocabulary, answer, write("[1]", [])[0], schema={"type": "array"})


@pytest.mark.parametrize("has_markers", [False, True])
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.spelling[:40])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(vocabularies, form, has_markers):
    """A random walk that is eager to write markers, also where they do not belong."""
    tokenizer, compiler, tokens = vocabularies(has_markers)
    closer = form.tags.after_value if form.tags else '"'
    phrases = [form.opener, form.closer, form.between, closer, "</think>", "<|end|>", *'}]",a1\n']
    phrases = [each.ids for each in tokenizer.encode([*filter(None, phrases)], None, False)]
    rng, num_calls = random.Random(0), 0
    for walk in range(12):
        must_call, begun = walk % 2, "<think>" * (walk % 3 == 0)
        answer = AnswerForm(form, {"put": STRICT["put"]}, walk % 4 < 2, "<think>", True, begun)
        matcher, ids = compiler.matcher("ebnf", AnswerGrammar(answer, tokens).text(must_call)), []
        while EOS not in ids[-1:] and len(ids) < 6000:
            mask = np.unpackbits(next_token_masks([matcher]).view(np.uint8), bitorder="little")
            allowed, phrase = np.flatnonzero(mask).tolist(), rng.choice(phrases)
            if matcher.state.validate_tokens(phrase) < len(phrase) or rng.random() < 0.2:
                is_over = EOS in allowed and rng.random() < len(ids) / 300
                phrase = [EOS if is_over else rng.choice(allowed)]
            for token in phrase:
                matcher.advance(token)
            ids += phrase
        assert ids[-1] == EOS and not matcher.problem, tokenizer.decode(ids, False, False)
        _, content, calls = parse(answer, tokenizer.decode(ids[:-1], False, False))
        assert not must_call or (calls and (form is HARMONY or not content))
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), PARAMETERS)
        num_calls += len(calls)
    assert num_calls >= 6


def fragments(form):
    tags = form.tags or formats.QWEN_XML.tags
    arguments = f"{tags.before_key}code{tags.after_key}1{tags.after_value}" if form.tags else "{}"
    head = f"{form.opener}{form.before_name}put{form.after_name}"
    return [
        head, head + arguments + form.after_arguments + form.closer, arguments, *form[:6], *tags,
        "put", "code", "<think>", "</think>", "<|channel|>analysis<|message|>", "<|end|>", "to=",
        "<|channel|>final<|message|>", *'{}<|" \né',
    ]  # fmt: skip


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.spelling[:40])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.booleans(), st.booleans(), st.sampled_from(["", "<think>"]))
def test_any_split_gives_the_whole_parse(form, data, is_parallel, splits, begun):
    text = "".join(data.draw(st.lists(st.sampled_from(fragments(form)), max_size=10)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    answer = AnswerForm(form, LOOSE, is_parallel, "<think>", splits, begun)
    _, content, calls = whole = answer.parser().feed(text, True)
    assert parse(answer, *pieces) == parse(answer, *text) == whole
    assert calls or splits or form is HARMONY or content == text
    assert all(isinstance(json.loads(call.arguments), dict) for call in calls)


def test_a_long_call_is_not_read_again_for_each_token(monkeypatch):
    monkeypatch.setattr(tool_calls, "_end_of_json", read := Mock(wraps=tool_calls._end_of_json))
    arguments = json.dumps({"code": "{a}" * 10_000})
    text = f'<tool_call>{{"name": "put", "arguments": {arguments}}}</tool_call>So.'
    assert parse(AnswerForm(formats.QWEN, LOOSE), *text) == ("", "So.", [("put", arguments)])
    assert sum(len(each.args[0]) for each in read.call_args_list) < 40 * len(text)


@pytest.mark.parametrize(
    "schema, text, value",
    [
        ({"type": "string"}, "null", "null"), ({"type": ["string", "null"]}, "None", None),
        ({"type": "boolean"}, "True", True), ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "seven", "seven"), ({}, "[1]", [1]), ({}, '"a"', '"a"'),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"enum": ["1", 2]}, "1", "1"), ({"enum": ["1", 2]}, "2", 2), (True, "\n\n", "\n\n"),
        ({"type": "array"}, "['x', None]", ["x", None]), ({"type": "array"}, "[f()]", "[f()]"),
        ({"type": "string"}, "['x']", "['x']"), ({"type": "object"}, "{1}", "{1}"),
    ],
)  # fmt: skip
def test_the_schema_types_a_tagged_value(schema, text, value):
    answer = AnswerForm(formats.QWEN_XML, {"f": Signature({"properties": {"k": schema}})})
    call = f"<tool_call><function=f><parameter=k>\n{text}\n</parameter></function></tool_call>"
    assert parse(answer, call)[2] == [("f", json.dumps({"k": value}))]


@pytest.mark.parametrize(
    "text, reasoning, content, calls",
    [
        ("plain <|channel|>", "", "plain <|channel|>", []),
        ("<|channel|>analysis<|message|>cut <|e", "cut <|e", "", []),
        ("<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|chan", "", "So.", []),
        (
            "<|channel|>commentary to=functions.put <|constrain|>json<|message|>{}",
            "", "", [("put", "{}")],
        ),
        *[
            (text, "", text, [])
            for text in ("to=python<|message|>1 + 1", "to=functions.put<|message|>{")
        ],
    ],
)  # fmt: skip
def test_gpt_oss_messages(text, reasoning, content, calls):
    answer = AnswerForm(HARMONY, LOOSE)
    assert parse(answer, text) == parse(answer, *text) == (reasoning, content, calls)


@pytest.mark.parametrize(
    "name, schema, problem",
    [
        ("f", {"anyOf": [PARAMETERS]}, "'f' may only list"), ("a b", {}, "name 'a b'"),
        ("f", {"required": ["a"]}, "no property"), ("f", {"properties": {"<": {}}}, "between tags"),
        ("f", {"properties": {"a": {"$ref": "#"}}}, "only refer"),
        ("f", {"properties": {f"k{n}": {} for n in range(999)} | {"<": {}}}, "32768 characters"),
    ],
)  # fmt: skip
def test_what_tags_cannot_hold_is_refused(name, schema, problem):
    functions = {name: Signature(schema, True)}
    with pytest.raises(RequestError, match=problem):
        AnswerGrammar(AnswerForm(formats.GLM47, functions), {}).text(False)


def test_an_argument_costs_only_the_definitions_that_it_needs(vocabularies):
    keys = [f"k{index}" for index in range(40)]
    definitions = {f"{key}/list": {"items": {"$ref": f"#/$defs/{key}"}} for key in keys}
    definitions |= {key: {"const": index} for index, key in enumerate(keys)}
    properties = {key: {"$ref": f"#/$defs/{key}~1list"} for key in keys}
    signature = Signature({"properties": properties, "$defs": definitions}, True)
    answer = AnswerForm(formats.GLM47, {"f": signature})
    call = "<tool_call>f<arg_key>k7</arg_key><arg_value>[{}]</arg_value></tool_call>"
    assert [allows(vocabularies(True), answer, call.format(n)) for n in (7, 8)] == [True, False]


@pytest.mark.parametrize(
    "name, form",
    [
        ("qwen2_5", formats.QWEN), ("llama3_2", formats.LLAMA3), ("llama3", None),
        ("mistral_nemo", formats.MISTRAL_LIST), ("smollm2", None), ("glm5", formats.GLM47),
    ],
)  # fmt: skip
def test_the_format_is_told_from_a_template(name, form):
    assert formats.format_of_template(published_template(name).read_text()) == form
