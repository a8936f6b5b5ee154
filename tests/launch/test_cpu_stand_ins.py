"""What the CPU platform does in place of SGLang's GPU kernels."""

from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32_kernel

from hspark_patches.cpu.fp8 import FP8, _widen
from hspark_patches.cpu.kernels import _murmur


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs the kernel in Triton's interpreter")
def test_the_hash_of_a_seed_is_sglangs():
    seed, positions = torch.tensor([0, 42, -(2**63), 2**63 - 1]), torch.tensor([0, 7, 99, 2**20])
    columns, wanted = torch.arange(16) * 9973, torch.zeros(4, 16, dtype=torch.int64)
    murmur_hash32_kernel[4, 1](seed, positions, columns, wanted, 4, 16, 16)
    assert _murmur(seed.to(torch.uint64), positions, columns).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("block", "scales", "wanted"),
    [
        ([2, 3], [[1, 2], [3, 4]], [[1, 1, 1, 2], [1, 1, 1, 2], [3, 3, 3, 4]]),
        (None, [5, 6], [[5] * 4, [6] * 4, [6] * 4]),
    ],
)
def test_fp8_weights_take_the_scale_of_their_block_or_shard(block, scales, wanted):
    layer, scales = torch.nn.Module(), torch.tensor(scales).float()
    layer.weight = torch.nn.Parameter(torch.ones(3, 4).to(FP8), requires_grad=False)
    layer.weight_scale = layer.weight_scale_inv = scales
    layer.logical_widths, layer.orig_dtype = [1, 2], torch.float32
    _widen(SimpleNamespace(block_quant=bool(block), weight_block_size=block), layer)
    assert layer.weight.tolist() == wanted
