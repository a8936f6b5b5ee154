import os
import shutil
import subprocess
import sys

import pytest

EVERY_KERNEL = """
from sglang_hspark.worker.self_check.kernels import *
check_kernels(Shape(0, 0, vocab=151936, gamma=7, chain=255, row_cap=8192), torch.half, "cuda")
"""
OVERRUN = """
from hspark_kernels.allocate import *
allocate(torch.rand(1, 7).cuda(), torch.tensor([500.0, 900.0, 0.0]).cuda()).start.cpu()
"""

pytestmark = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"
)


def sanitized(tool, program):
    """Without torch's caching allocator, each tensor is an allocation whose ends are watched."""
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    command += ["--kernel-name", "regex=^_[a-z_]+$", sys.executable, "-c", program]
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_kernels_touch_only_their_own_memory(tool):
    result = sanitized(tool, EVERY_KERNEL)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_a_read_out_of_bounds_is_caught():
    assert "Invalid __global__ read" in sanitized("memcheck", OVERRUN).stdout
