"""The public names and docstrings. `python -m tests.surface` writes docs/reference.md."""

import argparse
import functools
import importlib
import inspect
import typing
from pathlib import Path

import msgspec

import sidecar
from sidecar.cli.main import make_parser
from sidecar.config import EngineConfig
from sidecar.server.options import ServerOptions

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
PACKAGES = {
    "sidecar": "engine.md",
    "sidecar.rollouts": "loop.md#sample-groups-from-a-dataset",
    "sidecar.training": "loop.md#compute-the-loss",
    "sidecar.lang": "agents.md#write-the-agent-as-a-program",
    "sidecar.integrations.trl": "trl.md",
    "sidecar.integrations.deepspeed": "scaling.md#deepspeed",
}
_AS_THE_ENGINE = (sidecar.Client, sidecar.Router, sidecar.Runtime)
_TAKE_ARGUMENTS = (sidecar.Engine, sidecar.Runtime)
_NEVER_CONSTRUCTED = ("Episode", "Program", "State")  # by a caller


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
    """Without annotations, and with the keys of a `**options: Unpack[...]` in its place."""
    if typing.is_typeddict(function):
        kind = inspect.Parameter.KEYWORD_ONLY
        return [inspect.Parameter(name, kind) for name in function.__annotations__]
    if inspect.isclass(function) and issubclass(function, Exception):
        return []
    own = function.__init__ if function is sidecar.Engine else function
    found = []
    for each in inspect.signature(own).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            (options,) = typing.get_args(each.annotation)
            found += map(_keyword, options.__annotations__)
        elif each.name != "self":
            is_function = inspect.isfunction(each.default)
            default = _Named(each.default.__name__) if is_function else each.default
            found.append(each.replace(annotation=each.empty, default=default))
    return found


def every_parameter(function):
    """As `parameters`, and with the engine's arguments in the place of `**arguments`."""
    named = [each for each in parameters(function) if each.kind != each.VAR_KEYWORD]
    taken = {each.name for each in named}
    more = [each.name for each in arguments()] if function in _TAKE_ARGUMENTS else []
    return named + [_keyword(name) for name in more if name not in taken]


class _Named(str):
    """A default that shows as its name, without quotes."""

    __repr__ = str.__str__


def _keyword(name):
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_Named("..."))


def commands(parser=None):
    """Each command, and the spellings of its flags."""
    parser = parser or make_parser()
    flags = [flag for each in parser._actions for flag in each.option_strings]
    found = {parser.prog: [each for each in flags if each not in ("-h", "--help")]}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                found |= commands(each)
    return found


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


def entry(name, function):
    """The lines of one function: its name in bold, its parameters and its docstring."""
    lines = ["", f"**`{name}`**`{inspect.Signature(parameters(function))}`"]
    if function.__doc__ and not isinstance(function, functools.partial):
        lines += ["", *map("> {}".format, inspect.cleandoc(function.__doc__).splitlines())]
    return [line.rstrip() for line in lines]


def reference():
    lines = [
        "# Reference",
        "",
        "This page lists every public function with its docstring, and every flag and route.",
        "A program that uses only these keeps working in later releases. Each heading links to its",
        "guide. `python -m tests.surface` writes the page from the code.",
    ]
    for package, guide in PACKAGES.items():
        lines += ["", f"## [`{package}`]({guide})"]
        for name, function in callables(package):
            owner, _, method = name.rpartition(".")
            if not (
                getattr(sidecar, owner, None) in _AS_THE_ENGINE and hasattr(sidecar.Engine, method)
            ):
                lines += entry(name, function)
        if package == "sidecar":
            lines += ["", "`Client`, `Router` and `Runtime` have all of `Engine`'s methods."]
    lines += [
        "",
        "`sidecar.integrations.verl` has [two classes](scaling.md#verl), with verl's methods.",
    ]
    lines += [
        "",
        "## Commands",
        "",
        "[The engine's arguments](engine.md#arguments) are the flags of `sidecar serve`, beside",
        "[the server's](server.md#flags). [Benchmarks](bench.md) has the others.",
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
        "[The HTTP API](http.md) describes them.",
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
