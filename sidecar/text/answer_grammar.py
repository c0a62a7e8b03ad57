"""A Lark grammar for a whole answer: its reasoning, and then text, JSON or tool calls."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from sidecar.errors import RequestError
from sidecar.protocol.json_schema import schema_text
from sidecar.protocol.sampling_params import MAX_EBNF_LENGTH
from sidecar.text import harmony
from sidecar.text.answers import AnswerForm
from sidecar.text.grammar import JSON_STYLE
from sidecar.text.reasoning import REASONING, open_reasoning
from sidecar.text.tagged_values import ANNOTATIONS, DEFINITIONS, resolved, value_of
from sidecar.text.tool_formats import HARMONY, MISTRAL_LIST, Signature, Tags, ToolFormat

_ANY = "/(?s:.*)/"
_GAP = r"/\n{1,2}/?"  # free white space would let a model fill its answer with it
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_REFERENCE = re.compile(r'"\$ref": "(?:#/(\$defs|definitions)/([^/"]*))?')
_NAME, _KEY = re.compile(r"[\w.:/-]+"), re.compile(r'[^\n<>"]+')
_MAPS = ("properties", "patternProperties", *DEFINITIONS)
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class AnswerGrammar:
    """Writes the grammar of one answer.

    `tokens` has the id of each token that a grammar must name, as no text in one matches it.
    """

    def __init__(self, answer: AnswerForm, tokens: Mapping[str, int]) -> None:
        self._answer, self._tokens = answer, tokens
        longest_first = sorted(tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}  # of the rules, by their kind and body
        self._least_length = 0  # of the text, from what is written so far

    def text(self, must_call: bool, schema: dict[str, Any] | None = None) -> str:
        """Unless the answer `must_call`, it may be text, or JSON that fits `schema`."""
        write = self._messages if self._answer.form is HARMONY else self._start
        lines = [f"start: {write(must_call, schema)}"]
        for (kind, body), name in self._names.items():
            lines.append(f"{name}{'[lazy]' * (kind == 'lazy')}: {body}")
        _check_length(len(text := "\n".join(lines)))
        return text

    def _start(self, must_call: bool, schema: dict[str, Any] | None) -> str:
        form, is_free = self._answer.form, not must_call and schema is None
        options = [] if schema is None else [self._json(schema)]
        if form and self._answer.functions:
            calls = self._calls(form)
            bare = [calls] if form.may_be_bare else []
            if is_free:
                # Text that starts like a bare call would be read as one.
                unlike = r" & ~/\s*(\[\s*)?\{(?s:.*)/" if bare else ""
                options += [self._text([form.opener], unlike), *bare]
                options.append(f"{self._until(form.opener, unlike)} {calls}")
            else:
                options += [*bare, f"{self._literal(form.opener)} {calls}"]
        answer = f"({' | '.join(options)})"
        if reasoning := self._reasoning():
            return f"{reasoning} {'' if is_free else _GAP} {answer}"
        return answer

    def _reasoning(self) -> str:
        opener, begun = self._answer.opener, self._answer.begun
        if not opener:
            return ""
        rest = self._until(REASONING[opener])
        form = self._answer.form
        if form and (markers := [each for each in self._tokens if each in form.spelling]):
            mention = " | ".join(map(self._literal, markers))
            rest = f"({self._text([REASONING[opener]])} ({mention}))* {rest}"
        if open_reasoning(begun) == opener:
            return rest
        if opener in self._tokens:
            return f"({_GAP} {self._literal(opener)} {rest})?"
        opening = self._rule(f"/\\n{{0,2}}/ {_quoted(opener)}", "lazy")
        return f"({opening} {rest})?"

    def _messages(self, must_call: bool, schema: dict[str, Any] | None) -> str:
        def header(channel: str) -> str:
            return self._literal(harmony.CHANNEL + channel + harmony.MESSAGE)

        text, options = self._text(harmony.ENDS), []
        if not must_call:
            options.append(f"{header('final')} {text if schema is None else self._json(schema)}")
        for name, signature in self._answer.functions.items():
            channel, recipient = f"{harmony.CHANNEL}commentary", f" to=functions.{name}"
            headers = [
                self._literal(names + kind + harmony.MESSAGE)
                for names in (channel + recipient, recipient + channel)
                for kind in (" <|constrain|>json", " json", "")
            ]
            options.append(f"({' | '.join(headers)}) {self._arguments(name, signature, None)}")
        aside = header("analysis") + ("" if schema else f" | {header('commentary')}")
        end = self._until(harmony.ENDS[0], others=harmony.ENDS[1:])
        again = self._literal(f"{harmony.START}assistant")
        return f"(({aside}) {end} {again})* ({' | '.join(options)})"

    def _calls(self, form: ToolFormat) -> str:
        """What follows the opener."""
        options = [
            f"{self._literal(form.before_name + name + form.after_name)} "
            f"{self._arguments(name, signature, form.tags)}"
            for name, signature in self._answer.functions.items()
        ]
        call = self._rule(f"({' | '.join(options)}) {self._literal(form.after_arguments)}")
        more = f"({self._literal(form.between)} {call})*" if self._answer.is_parallel else ""
        calls = f'"[" {call} {more} "]"' if form is MISTRAL_LIST else f"{call} {more}"
        return self._rule(f"{calls} {self._literal(form.closer)}")

    def _arguments(self, name: str, signature: Signature, tags: Tags | None) -> str:
        root = signature.schema
        if not _NAME.fullmatch(name):
            raise RequestError(f"the name {name!r:.80} cannot be written in the model's format")
        if tags is None:
            return self._json({"type": "object"} | (root if signature.is_strict else {}))
        if not signature.is_strict:
            ends = " | ".join(map(self._literal, filter(None, tags[1::2])))
            key = f'{self._literal(tags.before_key)} /[^\\s<>"]+/ ({ends})'
            return self._rule(f"({key} {self._any_value(tags)})*")
        schema = resolved(root, root)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        is_plain = isinstance(properties, dict) and isinstance(required, list)
        if not is_plain or schema.keys() - _PLAIN_OBJECT - ANNOTATIONS:
            raise RequestError(f"the parameters of {name!r} may only list their properties")
        if not all(isinstance(key, str) and key in properties for key in required):
            raise RequestError(f"the parameters of {name!r} require a key that is no property")
        return " ".join(
            f"({self._argument(key, each, root, tags)}){'?' * (key not in required)}"
            for key, each in properties.items()
        )

    def _argument(self, key: str, schema: Any, root: dict[str, Any], tags: Tags) -> str:
        if not (_KEY.fullmatch(key) and isinstance(schema, dict | bool)):
            raise RequestError(f"the parameter {key!r:.80} cannot be written between tags")
        value, options = value_of(key, root), []
        start = self._literal(tags.before_key + key + tags.after_key)
        self._least_length += len(start)
        _check_length(self._least_length)  # early, as each argument may read all definitions
        if value.is_any_text:
            options.append(f"{start} {self._any_value(tags)}")
        elif value.is_listed and value.choices:
            texts = value.choices + ["null"] * (value.is_nullable and not tags.after_json_key)
            listed = " | ".join(self._literal(each + tags.after_value) for each in texts)
            options.append(f"{start} ({listed})")
        if tags.after_json_key or not options:
            start = self._literal(tags.before_key + key + (tags.after_json_key or tags.after_key))
            if isinstance(schema, dict):
                schema = _definitions_for(key, schema, root) | schema
            options.append(f"{start} {self._json(schema)} {self._literal(tags.after_value)}")
        return " | ".join(options)

    def _any_value(self, tags: Tags) -> str:
        closer = tags.after_value.strip()
        return f"{self._until(closer)} {self._literal(tags.after_value.partition(closer)[2])}"

    def _json(self, schema: Any) -> str:
        checked = json.loads(schema_text(schema))
        if not isinstance(checked, dict):
            checked = {"allOf": [checked]}
        styled = {"x-guidance": JSON_STYLE} | _without_annotations(checked)
        return self._rule(f"%json {json.dumps(styled, separators=(',', ':'))}")

    def _until(self, marker: str, condition: str = "", others: Iterable[str] = ()) -> str:
        """Any text, through the first `marker`. No text may spell a marker that is a token."""
        lead, *rest = self._token.split(marker)
        if rest:
            body = f"({_ANY} {_quoted(lead)})" if lead else _ANY
            text = self._text([marker, *others], condition, body)
            return f"{text} {self._literal(''.join(rest))}"
        return self._rule(self._text(others, condition, f"({_ANY} {_quoted(marker)})"), "lazy")

    def _text(self, without: Iterable[str], condition: str = "", body: str = _ANY) -> str:
        rules = "".join(f" & ~({_ANY} {_quoted(each)} {_ANY})" for each in without)
        return self._rule(body + rules + condition, "TEXT")

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._token.split(text))
        return " ".join(
            f"<[{self._tokens[each]}]>" if each in self._tokens else _quoted(each)
            for each in pieces
        )

    def _rule(self, body: str, kind: str = "rule") -> str:
        """The name of a rule with this body. In Lark, a name in capitals is a terminal's."""
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")


def _check_length(length: int) -> None:
    if length > MAX_EBNF_LENGTH:
        raise RequestError(f"the schemas make a grammar of over {MAX_EBNF_LENGTH} characters")


def _definitions_for(key: str, schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Only those that one argument needs, since each argument's rule has a copy."""
    needed: dict[str, Any] = {}
    unread = [schema]
    while unread:
        for kind, spelled in _REFERENCE.findall(json.dumps(unread.pop(), ensure_ascii=False)):
            if not kind:
                raise RequestError(f"the parameter {key!r} may only refer to $defs")
            name, known = unquote(spelled).replace("~1", "/").replace("~0", "~"), root.get(kind)
            if isinstance(known, dict) and name in known and name not in needed.get(kind, ()):
                needed.setdefault(kind, {})[name] = known[name]
                unread.append(known[name])
    return needed


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without_annotations(schema: Any) -> Any:
    """Descriptions are most of a schema, and a grammar's length is limited."""
    if isinstance(schema, list):
        return [*map(_without_annotations, schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    for key, value in kept.items():
        if key in _MAPS and isinstance(value, dict):
            kept[key] = {name: _without_annotations(each) for name, each in value.items()}
        elif key in _NESTED:
            kept[key] = _without_annotations(value)
    return kept
