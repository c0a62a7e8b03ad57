"""The public surface, read from the code. `python -m tests.surface` writes it down."""

import argparse
import importlib
import inspect
from pathlib import Path
from unittest import mock

import msgspec

import sidecar
from sidecar.cli import main as cli
from sidecar.config import EngineConfig
from sidecar.server.options import ServerOptions

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
RELEASED = Path(__file__).with_name("released.txt")
PACKAGES = {
    "sidecar": "engine.md",
    "sidecar.lang": "programs.md",
    "sidecar.integrations.trl": "trl.md",
    "sidecar.integrations.deepspeed": "deepspeed.md",
}
_AS_THE_ENGINE = (sidecar.Client, sidecar.Router, sidecar.Runtime)
_NEVER_CONSTRUCTED = ("Program", "State")  # by a caller


def callables(package):
    """Each function, class and method that the package exports, by name."""
    module = importlib.import_module(package)
    for name in module.__all__:
        if callable(found := getattr(module, name)) and name not in _NEVER_CONSTRUCTED:
            yield name, found
        if hasattr(found, "new_transcript"):
            continue  # a backend's methods are private
        for method, function in (
            inspect.getmembers(found, inspect.isfunction) if inspect.isclass(found) else ()
        ):
            if method[0] != "_" and function.__module__.startswith("sidecar"):
                yield f"{name}.{method}", function


def parameters(function):
    if inspect.isclass(function) and issubclass(function, Exception):
        return []
    own = function.__init__ if function is sidecar.Engine else function
    return [
        each.replace(
            annotation=each.empty,
            default=_Named(each.default)
            if callable(each.default) and each.default is not each.empty
            else each.default,
        )
        for each in inspect.signature(own).parameters.values()
        if each.name != "self"
    ]


class _Named:
    def __init__(self, function):
        self._name = function.__name__

    def __repr__(self):
        return self._name


def commands():
    """Each command, and the spellings of its flags."""

    def walk(parser):
        yield (
            parser.prog,
            [
                flag
                for each in parser._actions
                for flag in each.option_strings
                if flag not in ("-h", "--help")
            ],
        )
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for each in action.choices.values():
                    yield from walk(each)

    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    ) as parse:
        try:
            cli.main([])
        except SystemExit:
            return dict(walk(parse.call_args[0][0]))


def routes():
    from sidecar.server.app import ROUTERS

    listed = (each for router in ROUTERS for each in router.routes)
    return sorted(
        {
            (each.path, method)
            for each in listed
            if each.include_in_schema
            for method in each.methods
        }
    )


def arguments():
    return [each for kind in (EngineConfig, ServerOptions) for each in msgspec.structs.fields(kind)]


def facts():
    """What a caller may rely on, a line for each."""
    for package in PACKAGES:
        for name, function in callables(package):
            yield f"{package}.{name}"
            for place, each in enumerate(parameters(function)):
                at = f" at {place}" * (each.kind == each.POSITIONAL_OR_KEYWORD)
                yield f"{package}.{name} takes {each}{at}"
    yield from (f"argument {each.name}" for each in arguments())
    yield from (f"{name} {flag}" for name, flags in commands().items() for flag in flags)
    yield from (f"{method} {path}" for path, method in routes())


def reference():
    lines = [
        "# Reference",
        "",
        "All that is public. A program that uses only this keeps working in later releases.",
        "`python -m tests.surface` writes this page from the code, and a test keeps it in step.",
    ]
    for package, guide in PACKAGES.items():
        lines += ["", f"## [`{package}`]({guide})", "", "```text"]
        for name, function in callables(package):
            owner, _, method = name.rpartition(".")
            if not (
                getattr(sidecar, owner, None) in _AS_THE_ENGINE and hasattr(sidecar.Engine, method)
            ):
                lines.append(f"{name}{inspect.Signature(parameters(function))}")
        lines.append("```")
        if package == "sidecar":
            lines += ["", "`Client`, `Router` and `Runtime` have all of `Engine`'s methods."]
    lines += [
        "",
        "`sidecar.integrations.verl` has [two classes](ray.md#verl), with verl's methods.",
    ]
    lines += [
        "",
        "## Commands",
        "",
        "[The engine's arguments](engine.md#arguments) are the flags of `sidecar serve`, beside",
        "[the server's](server.md). [Benchmarks](bench.md) has the others.",
        "",
        "| Command | Flags |",
        "|---|---|",
    ]
    for name, flags in commands().items():
        if name != "sidecar bench":
            lines.append(f"| `{name}` | {', '.join(f'`{each}`' for each in flags)} |")
    lines += [
        "",
        "## Routes",
        "",
        "See [Routes](routes.md) and [OpenAI's API](openai.md).",
        "",
        "| Method | Paths |",
        "|---|---|",
    ]
    for wanted in sorted({method for _, method in routes()}):
        paths = (f"`{path}`" for path, method in routes() if method == wanted)
        lines.append(f"| {wanted} | {', '.join(paths)} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    kept = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("".join(f"{each}\n" for each in sorted({*kept, *facts()})))
