"""What users install works outside the checkout, with the packages that are symlinks in it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import GREEDY

pytestmark = pytest.mark.network

CHECKOUT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_the_sdist(folder):
    python("-m", "build", "--outdir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_the_sdist, git_url])
def test_an_install_generates_text(source, tmp_path, tiny, cpu_engine):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, source(tmp_path))
    assert {path.name.split("-")[0] for path in site.iterdir()} == {
        "bin",
        "sidecar",
        "rollout_sidecar",
    }
    program = f"""
import sidecar, sidecar.kernels.ops, sidecar.integrations.trl, sidecar.integrations.deepspeed
for module in (sidecar, sidecar.kernels.ops, sidecar.integrations.trl):
    assert module.__file__.startswith({str(site)!r}), module
print(ascii(sidecar.Engine({str(tiny.path)!r}, device="cpu").generate("a", {GREEDY})["text"]))
"""
    printed = python("-c", program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert printed.splitlines()[-1] == ascii(cpu_engine.generate("a", GREEDY)["text"])
