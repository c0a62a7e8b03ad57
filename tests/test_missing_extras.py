"""Without an extra, what needs it says how to install it."""

import importlib
import sys

import pytest

import sidecar
from sidecar import lang
from sidecar.memory.saver import _start_saver

URL = "http://127.0.0.1:1"  # never called


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("aiohttp", "client", lambda: sidecar.Client(URL)),
        ("aiohttp", "client", lambda: sidecar.Router([URL])),
        ("uvicorn", "server", lambda: sidecar.Runtime("model")),
        ("openai", "hosted", lambda: lang.OpenAI("model", base_url=URL)),
        ("anthropic", "hosted", lambda: lang.Anthropic("model", base_url=URL)),
        ("torch_memory_saver", "gpu", _start_saver),
    ],
)
def test_a_call_names_its_extra(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sidecar.ConfigError, match=rf"{module} must be installed.*'\.\[{extra}\]'"):
        use()


@pytest.mark.parametrize(
    ("trainer", "command"), [("deepspeed", r"'\.\[deepspeed\]'"), ("verl", "verl")]
)
def test_an_integration_names_its_trainer(trainer, command, monkeypatch):
    monkeypatch.setitem(sys.modules, trainer, None)
    monkeypatch.delitem(sys.modules, f"sidecar.integrations.{trainer}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"must be installed.*pip install {command}"):
        importlib.import_module(f"sidecar.integrations.{trainer}")
