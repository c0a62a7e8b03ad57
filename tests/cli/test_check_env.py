import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from sidecar.cli import check_env
from sidecar.cli.main import main

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def installed(monkeypatch):
    """The least version of everything, and no GPU."""
    versions = {
        name: allowed.split(",")[0].removeprefix(">=")
        for ranges in check_env.RANGES.values()
        for name, allowed in ranges.items()
    }
    monkeypatch.setattr(check_env, "_version", versions.get)
    monkeypatch.setattr(check_env, "_num_gpus", lambda: 0)
    return versions


def conflicts(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check-env"])
    return capsys.readouterr().out


def test_the_ranges_are_those_of_the_project():
    from sidecar.integrations.trl.kinds import _SUPPORTED_VERSIONS

    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    groups = {"": project["dependencies"]} | project["optional-dependencies"]
    for extra in groups.keys() - {"test", "lint"}:
        listed = {each.name: each.specifier for each in map(Requirement, groups[extra])}
        listed.pop(project["name"], None)
        assert {k: SpecifierSet(v) for k, v in check_env.RANGES[extra].items()} == listed
    assert f"trl{check_env.TRL_WITH_KNOWN_HOOKS}" == _SUPPORTED_VERSIONS


def test_it_reports_this_environment_and_no_secret(monkeypatch, capsys):
    for name in ("HF_TOKEN", "SIDECAR_API_KEY"):
        monkeypatch.setenv(name, "hunter2")
    check_env.check_env()
    printed = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in printed and "hunter2" not in printed


def test_nightlies_missing_extras_and_a_newer_trl_are_no_conflict(installed, capsys):
    installed.update({"torch": "2.11.0a0+git1234", "trl": "1.25.0", "fastapi": None})
    main(["check-env"])
    printed = capsys.readouterr().out
    assert "note: TRL's hooks" in printed and "no known conflict" in printed


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [
        ("transformers", "5.5.0", "sidecar needs transformers>=5.9,<6, and finds 5.5.0"),
        ("llguidance", None, "sidecar needs llguidance>=1.9, and finds none"),
        ("trl", "2.0", "the trl extra needs trl"),
        ("sidecar", "0.7.0", "PyPI's sidecar"),
    ],
)
def test_a_package_conflicts(installed, capsys, name, version, message):
    installed[name] = version
    assert f"conflict: {message}" in conflicts(capsys)


def test_a_hidden_package_and_lost_links_conflict(installed, monkeypatch, capsys, tmp_path):
    monkeypatch.delitem(sys.modules, "trl", raising=False)
    monkeypatch.syspath_prepend(CHECKOUT / "integrations")
    assert "hides the package trl" in conflicts(capsys)
    monkeypatch.setattr(check_env, "__file__", str(tmp_path / "cli/check_env.py"))
    assert "sidecar/kernels is no folder" in conflicts(capsys)


def test_a_gpu_is_listed_and_conflicts_with_the_interpreter(installed, monkeypatch, capsys):
    gpu = SimpleNamespace(name="T4", total_memory=2**34, major=7, minor=5)
    monkeypatch.setattr(check_env, "_num_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    printed = conflicts(capsys)
    assert "T4, 16.0 GiB, compute capability 7.5" in printed and "no bfloat16" in printed
    assert "conflict: TRITON_INTERPRET" in printed
