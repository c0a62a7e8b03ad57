"""What a program adds to its state. An expression only describes; `State` carries it out."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sidecar.errors import RequestError, suggest
from sidecar.lang.choices import ChoicesMethod, token_length_normalized

SAMPLING_KEYS = (
    "max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k", "min_p", "stop",
    "stop_token_ids", "no_stop_trim", "ignore_eos", "repetition_penalty", "frequency_penalty",
    "presence_penalty", "logit_bias", "regex", "json_schema", "ebnf", "thinking_budget",
)  # fmt: skip
LOGPROB_KEYS = ("return_logprob", "logprob_start_len", "top_logprobs_num")
_PATTERNS = {
    "int": r"-?[0-9]+",
    "float": r"-?[0-9]+(\.[0-9]+)?",
    "bool": "True|False",
    "str": r'"[^"\n]*"',
}


class Begin(NamedTuple):
    """The start of a turn."""

    role: str
    is_given: bool = False  # an assistant's turn in which nothing is generated


class End(NamedTuple):
    """The end of a turn."""

    role: str


class Image(NamedTuple):
    """An image, in any form that `image_data` takes."""

    data: Any


class Gen(NamedTuple):
    """A sample to draw, and the variable that keeps its text."""

    name: str | None
    params: dict[str, Any]


class Select(NamedTuple):
    """A choice to make, and the variable that keeps it."""

    name: str | None
    choices: tuple[str, ...]
    method: ChoicesMethod


Step = str | Begin | End | Image | Gen | Select


@dataclass(frozen=True)
class Expression:
    """A sequence of steps for a state to run. Join expressions and text with `+`."""

    steps: tuple[Step, ...]

    def __add__(self, other: "Expression | str") -> "Expression":
        return Expression(self.steps + steps_of(other))

    def __radd__(self, other: str) -> "Expression":
        return Expression(steps_of(other) + self.steps)

    def __format__(self, _: str) -> str:
        raise RequestError("an expression cannot go into an f-string; join it to text with +")


def steps_of(given: Any) -> tuple[Step, ...]:
    if isinstance(given, str):
        return (given,)
    if not isinstance(given, Expression):
        cure = "; add a list of messages as chat(messages)" if isinstance(given, list) else ""
        raise RequestError(f"a program adds text and expressions, not {type(given).__name__}{cure}")
    return given.steps


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    *,
    min_tokens: int | None = None,
    dtype: type | str | None = None,
    choices: Sequence[str] | None = None,
    choices_method: ChoicesMethod | None = None,
    **params: Any,
) -> Expression:
    """Sample, and keep the text as `state[name]`. `params` replace those of the run."""
    lengths = {"max_new_tokens": max_tokens, "min_new_tokens": min_tokens}
    params = {
        key: value for each in (lengths, params) for key, value in each.items() if value is not None
    }
    if choices is not None:
        if dtype or params.keys() - {"temperature"}:
            raise RequestError("gen with choices takes no sampling parameters")
        method = choices_method or token_length_normalized
        return select(name, choices, params.get("temperature", 0), method)
    for key in params.keys() - {*SAMPLING_KEYS, *LOGPROB_KEYS}:
        hint = "; fork the state for several samples" if key == "n" else suggest(key, SAMPLING_KEYS)
        raise RequestError(f"gen does not take {key!r}{hint}")
    if dtype is not None:
        if "regex" in params or (kind := str(getattr(dtype, "__name__", dtype))) not in _PATTERNS:
            raise RequestError(f"dtype is one of {', '.join(_PATTERNS)}, and goes with no regex")
        params["regex"] = _PATTERNS[kind]
    if isinstance(params.get("json_schema"), Mapping):
        params["json_schema"] = json.dumps(params["json_schema"])
    return Expression((Gen(_checked(name), params),))


def select(
    name: str | None = None,
    choices: Sequence[str] | None = None,
    temperature: float = 0,
    choices_method: ChoicesMethod = token_length_normalized,
) -> Expression:
    """Add the choice that the model ranks highest, and keep it as `state[name]`."""
    listed = tuple(choices) if isinstance(choices, list | tuple) else ()
    if not (listed and all(isinstance(each, str) and each for each in listed)):
        raise RequestError("choices must be a list of strings, none of them empty")
    if temperature:
        raise RequestError("select takes the best choice; to sample one, give gen a regex")
    if not callable(choices_method):
        raise RequestError("choices_method is a function, such as greedy_token_selection")
    return Expression((Select(_checked(name), listed, choices_method),))


def _checked(name: str | None) -> str | None:
    if not isinstance(name, str | None):
        raise RequestError(f"the first argument is a variable's name, not {name!r:.40}")
    return name


def image(data: Any) -> Expression:
    """A PIL image, an array, a file's bytes, base64, a `data:` URL or a path."""
    return Expression((Image(data),))


def turn(role: str, content: Expression | str | None = None) -> Expression:
    steps = () if content is None else steps_of(content)
    is_given = not any(isinstance(each, Gen | Select) for each in steps)
    return Expression((Begin(role, is_given), *steps, End(role)))


def chat(messages: Iterable[Mapping[str, Any]]) -> Expression:
    """A turn for each message, which has a `role` and text as its `content`."""
    steps: list[Step] = []
    for each in messages:
        match each:
            case {"role": str(role), "content": str(content), **rest} if not any(rest.values()):
                steps += turn(role, content).steps
            case _:
                raise RequestError(f"a message has only a role and text, unlike {each!r:.80}")
    return Expression(tuple(steps))


def _marker(step: Begin | End) -> Callable[[], Expression]:
    return lambda: Expression((step,))


system, user, assistant = partial(turn, "system"), partial(turn, "user"), partial(turn, "assistant")
system_begin, system_end = _marker(Begin("system")), _marker(End("system"))
user_begin, user_end = _marker(Begin("user")), _marker(End("user"))
assistant_begin, assistant_end = _marker(Begin("assistant")), _marker(End("assistant"))
