"""The `sidecar` command: parses its flags, and runs `serve`, `bench` or `check-env`."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import inspect

from sidecar.bench.flags import add_benchmarks
from sidecar.cli.check_env import check_env
from sidecar.cli.sglang_flags import take_sglangs_flags
from sidecar.config import EngineConfig
from sidecar.errors import SidecarError, suggest
from sidecar.server.options import ServerOptions, parse_arguments
from sidecar.tensor_parallel.processes import serve_as_other_node
from sidecar.version import __version__

_ALIASES = {
    "model_path": ["--model"],
    "tp_size": ["--tp", "--tensor-parallel-size"],
    "dp_size": ["--dp", "--data-parallel-size"],
    "attn_dp_size": ["--attention-data-parallel-size"],
    "dist_init_addr": ["--nccl-init-addr"],
    "speculative_draft_model_path": ["--speculative-draft-model"],
}


def main(arguments: Sequence[str] | None = None) -> None:
    parsed, unknown = make_parser().parse_known_args(arguments)
    given = vars(parsed)
    run, command = given.pop("run"), given.pop("parser")
    if run is _serve:
        others, unknown = take_sglangs_flags(unknown)
        given |= others
    if unknown:
        flag = unknown[0].partition("=")[0]
        flags = re.findall(r"--[\w-]+", command.format_usage())
        command.exit(2, f"sidecar: unsupported argument {flag}{suggest(flag, flags)}\n")
    try:
        run(given)
    except SidecarError as problem:
        sys.exit(f"sidecar: {problem}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sidecar", description="A rollout engine for RL.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str, docs: str, run: Callable[..., None]) -> Any:
        description = f"{summary[0].upper()}{summary[1:]}. See {docs}."
        one = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        one.set_defaults(run=run, parser=one)
        return one

    _add_flags(add("serve", "serve a model over HTTP", "docs/server.md and docs/engine.md", _serve))
    add_benchmarks(add("bench", "measure an engine", "docs/bench.md", _bench))
    add("check-env", "report versions, GPUs and known conflicts", "docs/bench.md", _check_env)
    return parser


def _bench(arguments: dict[str, Any]) -> None:
    from sidecar.bench.run import run

    run(argparse.Namespace(**arguments))


def _check_env(_: dict[str, Any]) -> None:
    if not check_env():
        sys.exit(1)


def _serve(arguments: dict[str, Any]) -> None:
    arguments["custom_logit_processors"] = dict(arguments["custom_logit_processors"] or ())
    if arguments["api_key"] is None:
        arguments["api_key"] = os.environ.get("SIDECAR_API_KEY")
    config, options = parse_arguments(arguments)
    if config.node_rank:
        return serve_as_other_node(config)
    from sidecar.server.run import serve

    serve(config, options, lambda url: print(f"sidecar is ready at {url}", flush=True))


def _add_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of the server's options and of the engine's config."""
    for kind, title in ((ServerOptions, "the server"), (EngineConfig, "the engine")):
        group, described = parser.add_argument_group(title), inspect.type_info(kind)
        assert isinstance(described, inspect.StructType)
        for field in described.fields:
            flags = ["--" + field.name.replace("_", "-"), *_ALIASES.get(field.name, ())]
            group.add_argument(
                *flags, dest=field.name, required=field.required, **_argparse_options(field)
            )


def _argparse_options(field: inspect.Field) -> dict[str, Any]:
    kind = field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
    has_default = field.default not in (None, msgspec.NODEFAULT)
    shown = {"help": f"default: {field.default}"} if has_default else {}
    match kind:
        case inspect.BoolType() if field.default:
            return {"action": argparse.BooleanOptionalAction, "default": True}
        case inspect.BoolType():
            return {"action": "store_true"}
        case inspect.LiteralType():
            return shown | {"choices": kind.values}
        case inspect.DictType():
            return {"nargs": "+", "type": _pair, "metavar": "NAME=MODULE:ATTRIBUTE"}
        case inspect.ListType():
            return {"nargs": "+", "metavar": "TEXT"}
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
