"""The `sidecar` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import inspect

from sidecar.config import EngineConfig
from sidecar.errors import SidecarError, suggest
from sidecar.server.options import ServerOptions, parse_arguments
from sidecar.version import __version__

_OTHER_SPELLINGS = {"model_path": ["--model"], "tp_size": ["--tp", "--tensor-parallel-size"]}
_ALWAYS_ON = ("--enable-metrics", "--enable-cache-report")  # SGLang needs them asked for


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "sidecar", description="A rollout engine for RL.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve = commands.add_parser(
        "serve", help="serve a model over HTTP", allow_abbrev=False,
        description="Serve a model over HTTP. docs/server.md and docs/engine.md explain the flags.",
    )  # fmt: skip
    flags = _add_flags(serve)
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        serve.exit(2, f"sidecar: unsupported argument {flag}{suggest(flag, flags)}\n")
    try:
        _serve({name: value for name, value in vars(parsed).items() if name != "always_on"})
    except SidecarError as problem:
        sys.exit(f"sidecar: {problem}")


def _serve(arguments: dict[str, Any]) -> None:
    arguments["custom_logit_processors"] = dict(arguments["custom_logit_processors"] or ())
    if arguments["api_key"] is None:
        arguments["api_key"] = os.environ.get("SIDECAR_API_KEY")
    config, options = parse_arguments(arguments)
    from sidecar.server.run import serve

    serve(config, options, lambda url: print(f"sidecar is ready at {url}", flush=True))


def _add_flags(parser: argparse.ArgumentParser) -> list[str]:
    """One for each of the engine's arguments and the server's."""
    flags = []
    for kind, title in ((ServerOptions, "the server"), (EngineConfig, "the engine")):
        group, described = parser.add_argument_group(title), inspect.type_info(kind)
        assert isinstance(described, inspect.StructType)
        for field in described.fields:
            flags.append("--" + field.name.replace("_", "-"))
            spellings = [flags[-1], *_OTHER_SPELLINGS.get(field.name, ())]
            group.add_argument(
                *spellings, dest=field.name, required=field.required, **_reading(field)
            )
    parser.add_argument(*_ALWAYS_ON, dest="always_on", action="store_true", help="always on")
    return flags


def _reading(field: inspect.Field) -> dict[str, Any]:
    kind = field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
    has_default = field.default not in (None, msgspec.NODEFAULT)
    shown = {"help": f"default: {field.default}"} if has_default else {}
    match kind:
        case inspect.BoolType():
            return {"action": "store_true"}
        case inspect.LiteralType():
            return shown | {"choices": kind.values}
        case inspect.DictType():
            return {"nargs": "+", "type": _pair, "metavar": "NAME=MODULE:ATTRIBUTE"}
        case inspect.IntType():
            return shown | {"type": int, "metavar": "N"}
        case inspect.FloatType():
            return shown | {"type": float, "metavar": "X"}
    return shown | {"metavar": "TEXT"}


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=MODULE:ATTRIBUTE")
    return name, value
