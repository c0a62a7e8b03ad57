"""How each family of models writes its tool calls. The parser and the grammar both read this."""

from typing import Any, Literal, NamedTuple


class Tags(NamedTuple):
    """What surrounds an argument, in a format that writes each one apart and not as JSON."""

    before_key: str
    after_key: str
    after_value: str
    after_json_key: str = ""  # if the model says which values are JSON, what follows their keys


class ToolFormat(NamedTuple):
    """Calls are `opener`, then each call with `between` them, and then `closer`.

    A call is `before_name`, its name, `after_name`, its arguments and `after_arguments`. The
    grammar writes white space as it is here, and the parser takes any.
    """

    opener: str
    before_name: str
    after_name: str
    after_arguments: str
    between: str
    closer: str = ""
    tags: Tags | None = None
    is_json: bool = False  # whether a call is one JSON object, whose keys may come in any order
    may_be_bare: bool = False  # whether calls that start the text need no opener

    @property
    def spelling(self) -> str:
        """All of its markers, to look for special tokens in."""
        return "".join((*self[:6], *(self.tags or ())))


class Signature(NamedTuple):
    """What a request says of a function's arguments."""

    schema: dict[str, Any]
    is_strict: bool = False  # whether a grammar holds them to the schema


_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_NEXT = f"{_CLOSE}\n{_OPEN}"
_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '

QWEN = ToolFormat(_OPEN, f"\n{_NAME}", _ARGUMENTS, "}\n", _NEXT, _CLOSE, is_json=True)
QWEN_XML = ToolFormat(
    _OPEN, "\n<function=", ">\n", "</function>\n", _NEXT, _CLOSE,
    Tags("<parameter=", ">\n", "\n</parameter>\n"),
)  # fmt: skip
GLM45 = ToolFormat(
    _OPEN, "", "\n", "", _NEXT, _CLOSE,
    Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
)  # fmt: skip
GLM47 = ToolFormat(
    _OPEN, "", "", "", _CLOSE + _OPEN, _CLOSE,
    Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)  # fmt: skip
LLAMA3 = ToolFormat(
    "<|python_tag|>", _NAME, '", "parameters": ', "}", "; ", is_json=True, may_be_bare=True
)
MISTRAL = ToolFormat("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]", is_json=True)
MISTRAL_LIST = ToolFormat("[TOOL_CALLS]", _NAME, _ARGUMENTS, "}", ", ", is_json=True)
DEEPSEEK_V3 = ToolFormat(
    "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n",
    "\n```<｜tool▁call▁end｜>", "\n", "<｜tool▁calls▁end｜>",
)  # fmt: skip
DEEPSEEK_V31 = ToolFormat(
    "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "",
    "<｜tool▁calls▁end｜>",
)  # fmt: skip
DEEPSEEK_V41 = ToolFormat(
    "<｜DSML｜ calls>", '\n<｜DSML｜ invoke name="', '">\n', "</｜DSML｜ invoke>", "",
    "\n</｜DSML｜ calls>",
    Tags(
        '<｜DSML｜ parameter name="', '" string="true">', "</｜DSML｜ parameter>\n",
        '" string="false">',
    ),
)  # fmt: skip
# gpt-oss's. A call is a message of its own, so `harmony.py` reads it.
HARMONY = ToolFormat(
    "<|start|>", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "",
    "<|end|>", "<|call|>",
)  # fmt: skip

ToolCallParserName = Literal[
    "qwen", "qwen25", "qwen3_coder", "glm", "glm45", "glm47", "llama3", "mistral", "deepseekv3",
    "deepseekv31", "deepseekv41", "gpt-oss",
]  # fmt: skip
FORMATS: dict[ToolCallParserName, ToolFormat] = {
    "qwen": QWEN, "qwen25": QWEN, "qwen3_coder": QWEN_XML, "glm": GLM45, "glm45": GLM45,
    "glm47": GLM47, "llama3": LLAMA3, "mistral": MISTRAL, "deepseekv3": DEEPSEEK_V3,
    "deepseekv31": DEEPSEEK_V31, "deepseekv41": DEEPSEEK_V41, "gpt-oss": HARMONY,
}  # fmt: skip


def format_of_template(source: str) -> ToolFormat | None:
    if MISTRAL.opener in source:
        return MISTRAL if MISTRAL.after_name in source else MISTRAL_LIST
    if "<|channel|>" in source and "to=assistant" in source and HARMONY.closer in source:
        return HARMONY
    if DEEPSEEK_V41.opener in source:
        return DEEPSEEK_V41
    if DEEPSEEK_V3.opener in source:
        return DEEPSEEK_V3 if "```json" in source else DEEPSEEK_V31
    if _OPEN in source:
        if "<arg_key>" in source:
            return GLM47 if "</arg_key><arg_value>" in source else GLM45
        return QWEN_XML if "<function=" in source else QWEN
    return LLAMA3 if "<|start_header_id|>" in source and "ipython" in source else None
