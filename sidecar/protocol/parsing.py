"""Turns a caller's keyword arguments into a checked struct."""

import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError, SidecarError, suggest
from sidecar.protocol import launch_arguments as launch
from sidecar.protocol.idle import describe, idle_fields, without_idle

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def parse_options(
    given: Mapping[str, Any], kind: type[_Struct], noun: str, error: type[SidecarError]
) -> _Struct:
    """Refuse unknown names and bad values by name. `None` asks for the default.

    The struct may have `IDLE` and `ALIASES`, as `Call` describes them.
    """
    aliases = getattr(kind, "ALIASES", {})
    given = only_known(given, (*kind.__struct_fields__, *aliases), idle_fields(kind), noun, error)
    for alias, name in aliases.items():
        if (each := given.pop(alias, None)) is not None:
            if given.get(name) is not None:
                raise error(f"pass either {alias} or {name}", alias)
            given[name] = each
    values = {name: _plain(value) for name, value in given.items() if value is not None}
    try:
        return msgspec.convert(values, kind, str_keys=True)
    except msgspec.ValidationError as problem:
        found = re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.(\w+)(.*)`", str(problem), re.DOTALL)
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", str(problem)):
            raise error(f"missing {noun} {missing[1]}", missing[1]) from None
        if not found:
            raise error(f"bad {noun}: {problem}") from None
        reason, name, rest = found.groups()
        if choices := _choices(kind, name):
            reason = f"use one of {', '.join(map(repr, choices))}"
        elif rest:
            reason += f", at {name}{rest}"
        raise error(f"bad {noun} {name}={given[name]!r:.80}: {reason}", name) from None


def only_known(
    given: Mapping[str, Any],
    known: Collection[str],
    idle: Mapping[str, Any],
    noun: str,
    error: type[SidecarError],
) -> dict[str, Any]:
    """Leave out what asks for nothing, and refuse any other name that is not `known`."""
    asking = without_idle(given, idle)
    for name in asking:
        if name not in known:
            hint = describe(idle[name]) if name in idle else suggest(name, known)
            raise error(f"unsupported {noun} {name!r}{hint}", str(name)[:100])
    return asking


def check_names(
    names: Iterable[str], known: Collection[str], noun: str, error: type[SidecarError]
) -> None:
    only_known(dict.fromkeys(names), known, {}, noun, error)


def parse_engine_config(arguments: Mapping[str, Any], beside: Collection[str] = ()) -> EngineConfig:
    """The result has a `random_seed`. `beside` names the arguments that are someone else's."""
    given = {name: value for name, value in arguments.items() if name not in beside}
    for phase in ("prefill", "decode"):
        if given.get(name := f"cuda_graph_backend_{phase}") == "disabled":
            given |= {name: None, f"disable_{phase}_cuda_graph": True}
    if given.get("enable_dp_attention") and (groups := given.get("dp_size")) not in (None, 1):
        if given.get("attn_dp_size") not in (None, 1, groups):
            raise ConfigError("with enable_dp_attention, dp_size and attn_dp_size must agree")
        given |= {"dp_size": 1, "attn_dp_size": groups}
    known = (*EngineConfig.__struct_fields__, *EngineConfig.ALIASES, *beside)
    noun = "argument" if beside else "engine argument"
    given = only_known(given, known, _idle_arguments(given), noun, ConfigError)
    for name in ("dtype", "trainer_dtype", "device", "log_level"):
        if isinstance(value := given.get(name), str) or type(value).__module__ == "torch":
            given[name] = str(value).lower().removeprefix("torch.")
    if given.get("random_seed") is None:
        given["random_seed"] = secrets.randbits(63)
    return parse_options(given, EngineConfig, "engine argument", ConfigError)


def _idle_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    idle = dict(launch.IDLE_ARGUMENTS)
    if not (given.get("enable_lora") or given.get("lora_paths")):
        idle |= launch.IDLE_WITHOUT_LORA
    if given.get("speculative_algorithm") != "NGRAM":
        idle |= launch.IDLE_WITHOUT_NGRAMS
    if given.get("nnodes") in (None, 1):
        idle |= launch.IDLE_ON_ONE_MACHINE
    return idle


def _choices(kind: type, name: str) -> list[str]:
    annotation = get_type_hints(kind)[name]
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def _plain(value: Any, depth: int = 1) -> Any:
    """Paths, and numpy's and torch's numbers and arrays, as Python's own types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if depth and isinstance(value, Mapping):
        return {_plain(key, 0): _plain(item, 0) for key, item in value.items()}
    if depth and isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        return [item if type(item) is int else _plain(item, 0) for item in value]
    return value
