import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "support" / "compile_kernels.py"


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_every_kernel_compiles_ahead_of_time(arch, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    run = subprocess.run([sys.executable, SCRIPT, str(arch)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    built = json.loads(run.stdout)
    assert list(built) == [
        "_scan",
        "_copy",
        "_price",
        "_choose",
        "_allocate",
        "_pack",
        "_draw",
        "_accept",
        "_learn",
    ]
    for kernel in built.values():
        assert kernel["target"].rstrip("a") == f"sm_{arch}"
        assert kernel["cubin_bytes"] > 0
