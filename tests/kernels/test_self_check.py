import pytest
import torch

from hspark_kernels import pack
from sglang_hspark.errors import LaunchError
from sglang_hspark.policy.policy import Shape
from sglang_hspark.worker.self_check.kernels import check_kernels
from support.kernels import DEVICE

SHAPE = Shape(pool=49, context=40960, vocab=5000, gamma=7, chain=31, row_cap=8192)


def test_the_kernels_pass():
    check_kernels(SHAPE, torch.half, torch.device(DEVICE))


def test_a_kernel_that_differs_stops_the_launch_by_name(monkeypatch):
    class NeverLaunched:
        def __getitem__(self, grid):
            return lambda *args: None

    monkeypatch.setattr(pack, "_pack", NeverLaunched())
    with pytest.raises(LaunchError, match=r"self-check failed \(pack_triton differs from its twin"):
        check_kernels(SHAPE, torch.half, torch.device(DEVICE))
