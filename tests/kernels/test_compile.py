import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "support" / "compile_kernels.py"


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_every_kernel_compiles_ahead_of_time_and_spills_nothing(arch, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    run = subprocess.run([sys.executable, SCRIPT, str(arch)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    built = json.loads(run.stdout)
    selection = ["_scan", "_copy", "_price", "_choose", "_allocate"]  # of at most 6 launches
    rest = ["_pack", "_schedule", "_draw", "_accept", "_learn", "_allocate"]
    assert [kernel["name"] for kernel in built] == selection + rest
    assert {kernel["target"].rstrip("a") for kernel in built} == {f"sm_{arch}"}
    assert [kernel for kernel in built if kernel["spilt"]] == []
