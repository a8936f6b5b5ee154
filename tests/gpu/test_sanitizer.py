import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_kernels_touch_only_their_own_memory(tool):
    """Without torch's caching allocator, each tensor is an allocation whose ends are watched."""
    shape = "Shape(pool=0, context=0, vocab=151936, gamma=7, chain=255, row_cap=8192)"
    check = f"from sglang_hspark.self_check import *; self_check({shape}, torch.half, 'cuda')"
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    command += ["--kernel-name", "regex=^_[a-z_]+$", sys.executable, "-c", check]
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
