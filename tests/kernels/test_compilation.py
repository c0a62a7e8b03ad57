import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 100])  # 86 is 89 without fp8
def test_kernels_compile_and_fit_in_shared_memory(architecture):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_only", str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
