import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("architecture", "shared_kib"), [(80, 163), (89, 99), (90, 227)])
def test_kernels_compile_and_fit_in_shared_memory(architecture, shared_kib):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_only", str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    shared = [int(line.split()[1]) for line in done.stdout.splitlines()]
    assert 0 < max(shared) <= shared_kib * 1024
