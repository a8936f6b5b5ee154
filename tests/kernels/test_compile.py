import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "support" / "compile_kernels.py"


# A model with no drafter has blocks of 1.
@pytest.mark.parametrize(("arch", "gamma"), [(80, 7), (90, 7), (100, 7), (90, 1)])
def test_every_kernel_compiles_ahead_of_time_and_spills_nothing(arch, gamma, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, SCRIPT, str(arch), str(gamma)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    built = json.loads(run.stdout)
    selection = ["_scan", "_copy", "_price", "_choose", "_allocate"]  # of at most 6 launches
    rest = ["_pack", "_schedule", "_rejection_sample", "_accept", "_learn", "_allocate"]
    assert [kernel["name"] for kernel in built] == selection + rest
    assert {kernel["target"].rstrip("a") for kernel in built} == {f"sm_{arch}"}
    assert [kernel for kernel in built if kernel["spilt"]] == []
