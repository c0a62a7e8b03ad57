"""Real chat templates, for the tests of tool calls."""

import importlib.util
from pathlib import Path

import pytest


def published_template(name):
    """Models' own templates, which TRL ships."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    if not (file := folder / f"{name}.jinja").exists():
        pytest.skip(f"this TRL has no template {name}")
    return file
