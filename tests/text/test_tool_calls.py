import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.text import harmony
from sidecar.text.tool_calls import ToolCallParser
from sidecar.text.tool_formats import LLAMA3, MISTRAL, QWEN, Signature

NAMES = dict.fromkeys(("add", "now"), Signature({}))
ADD, NOW = '{"name": "add", "arguments": {"a": 1.50}}', '{"name": "now"}'
BOTH = [("add", '{"a": 1.50}'), ("now", "{}")]


def parse(form, *pieces, is_parallel=True):
    parser = ToolCallParser(form, NAMES, is_parallel)
    results = [parser.feed(piece, False) for piece in pieces] + [parser.feed("", True)]
    return "".join(each[0] for each in results), [call for each in results for call in each[1]]


@pytest.mark.parametrize(
    "form, text, content, calls",
    [
        (QWEN, f"a\n<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{NOW}</tool_call>\n", "a", BOTH),
        (QWEN, f"a <tool_call>{ADD}</tool_call> b\n", "a b\n", BOTH[:1]),
        (QWEN, f"<tool_call>{{oops <tool_call>{NOW}</tool_call>", "<tool_call>{oops", BOTH[1:]),
        (
            QWEN, '<tool_call>{"arguments": {"a": "</tool_call>"}, "name": "add"}</tool_call>',
            "", [("add", '{"a": "</tool_call>"}')],
        ),
        (LLAMA3, f" {ADD.replace('arguments', 'parameters')}; {NOW}", "", BOTH),
        (LLAMA3, f"Well.<|python_tag|>{ADD};{NOW}", "Well.", BOTH),
        (MISTRAL, f"[TOOL_CALLS] [{ADD}, {NOW}]", "", BOTH),
        (MISTRAL, '[1][TOOL_CALLS][{"name": "now", "id": "123456789"}]', "[1]", BOTH[1:]),
        (MISTRAL, '[TOOL_CALLS]add[ARGS]{"a": 1.50}[TOOL_CALLS]now[CALL_ID]x1[ARGS]{}', "", BOTH),
    ],
)  # fmt: skip
def test_calls_are_found(form, text, content, calls):
    assert parse(form, text) == parse(form, *text) == (content, calls)


@pytest.mark.parametrize(
    "form, text",
    [
        (QWEN, " a < b <tool_c"),
        (QWEN, " \n"),
        (QWEN, f"<tool_call>{ADD}"),
        (QWEN, f"<tool_call>{ADD[:-1]}</tool_call>"),
        (QWEN, '<tool_call>{"name": "unknown"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "add", "args": {"a": 1}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        (QWEN, '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "add", "arguments": {}, "parameters": {}}</tool_call>'),
        (LLAMA3, '{"answer": 4}'),
        (LLAMA3, f"For example {ADD}"),
        (LLAMA3, "<|python_tag|>print(1)"),
        (LLAMA3, "[" * 3000),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, f"[TOOL_CALLS][{ADD}, "),
        (MISTRAL, '[TOOL_CALLS]add[ARGS]{"a": NaN}'),
    ],
    ids=lambda value: value[:60] if isinstance(value, str) else "",
)
def test_what_is_no_call_stays_content(form, text):
    assert parse(form, text) == parse(form, *text) == (text, [])


def test_a_second_call_is_content_unless_calls_may_be_parallel():
    second = f"<tool_call>{NOW}</tool_call>"
    text = f"<tool_call>{ADD}</tool_call>{second}"
    assert parse(QWEN, text, is_parallel=False) == (second, BOTH[:1])


@pytest.mark.parametrize(
    "form, thought, call",
    [
        (QWEN, f"<think>a <tool_call>{ADD}</tool_call></think>", f"<tool_call>{NOW}</tool_call>"),
        (LLAMA3, f"<think><|python_tag|>{ADD}</think>", NOW),
        (MISTRAL, f"[THINK][TOOL_CALLS][{ADD}][/THINK]", f"[TOOL_CALLS][{NOW}]"),
    ],
)
def test_a_call_within_reasoning_is_content(form, thought, call):
    text = f"{thought}\n{call}"
    assert parse(form, text) == parse(form, *text, is_parallel=False) == (thought, BOTH[1:])
    cut_off = thought[:-3]
    assert parse(form, cut_off) == parse(form, *cut_off) == (cut_off, [])


def test_within_an_answer_an_opener_needs_its_closer():
    call = f"<tool_call>{NOW}</tool_call>"
    for content in (
        "I look up the <think> tag.",
        f"Hm. <think><tool_call>{ADD}</tool_call></think>",
    ):
        text = f"{content}\n{call}"
        assert parse(QWEN, text) == parse(QWEN, *text) == (content, BOTH[1:])


def test_content_and_calls_do_not_wait_for_the_end():
    parser = ToolCallParser(QWEN, NAMES)
    assert parser.feed("1 < 2 <tool", False) == ("1 < 2", [])
    assert parser.feed(f"_call>{ADD}</tool_call>", False) == ("", BOTH[:1])
    assert ToolCallParser(LLAMA3, NAMES).feed("Hello", False) == ("Hello", [])


FRAGMENTS = [
    ADD, NOW, f"[{ADD}]", f"<tool_call>{NOW}</tool_call>", "<tool_call>", "</tool_call>", "add",
    "<|python_tag|>", "[TOOL_CALLS]", "[TOOL_CALLS]now[ARGS]{}", "[ARGS]", "[CALL_ID]", "{}",
    "<think>", "</think>", "[THINK]", "[/THINK]", *'{}[]<";, \né',
]  # fmt: skip


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join), st.booleans(), st.data())
def test_any_split_gives_the_same(text, is_parallel, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for form in (QWEN, LLAMA3, MISTRAL):
        content, calls = whole = ToolCallParser(form, NAMES, is_parallel).feed(text, True)
        assert parse(form, *pieces, is_parallel=is_parallel) == whole
        assert parse(form, *text, is_parallel=is_parallel) == whole
        assert calls or content == text
        assert all(isinstance(json.loads(call.arguments), dict) for call in calls)


def test_a_long_call_of_gpt_oss_is_not_read_again_for_each_piece(monkeypatch):
    lengths, read = [], harmony.after_json_object
    monkeypatch.setattr(harmony, "after_json_object", lambda x: lengths.append(len(x)) or read(x))
    arguments = json.dumps({"code": "<|end|> " * 20_000})
    text = f"<|channel|>commentary to=functions.f<|message|>{arguments}<|call|>"
    parser = harmony.HarmonyParser(["f"])
    starts = range(0, len(text), 8)
    parts = [parser.feed(text[at : at + 8], at == starts[-1]) for at in starts]
    assert [call.arguments for part in parts for call in part.calls] == [arguments]
    assert sum(lengths) < 12 * len(text)
