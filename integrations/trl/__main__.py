"""`python -m sidecar.integrations.trl grpo ...`: TRL's own command, sampling from an engine."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

from sidecar.errors import SidecarError
from sidecar.integrations.trl.construction import with_sidecar

_TRAINERS = {"grpo": "GRPOTrainer", "rloo": "RLOOTrainer", "distillation": "DistillationTrainer"}


def main(arguments: Sequence[str] | None = None) -> None:
    import trl

    parser = argparse.ArgumentParser(
        "python -m sidecar.integrations.trl", allow_abbrev=False,
        description="Runs one of TRL's commands. Other flags are those of `trl COMMAND --help`.",
    )  # fmt: skip
    parser.add_argument("command", choices=_TRAINERS)
    parser.add_argument(
        "--sidecar", type=_json_object, default={}, metavar="JSON", help="use_sidecar's arguments"
    )
    ours, theirs = parser.parse_known_args(arguments)
    script = importlib.import_module(f"trl.scripts.{ours.command}")
    configs = script.make_parser(prog=f"{parser.prog} {ours.command}").parse_args_and_config(theirs)
    name = _TRAINERS[ours.command]
    try:
        with mock.patch.object(trl, name, with_sidecar(getattr(trl, name), **ours.sidecar)):
            script.main(*configs)
    except SidecarError as problem:
        sys.exit(f"sidecar: {problem}")


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r:.80} is not a JSON object")


if __name__ == "__main__":
    main()
