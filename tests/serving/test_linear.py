import pytest
import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

from hspark_patches.cpu.linear import pack_weights, rough_linear


@torch.no_grad()
def test_a_packed_layer_equals_the_plain_one():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(32, 16), torch.randn(6, 32)
    layer.quant_method = UnquantizedLinearMethod()
    pack_weights(layer)
    torch.testing.assert_close(layer.quant_method.apply(layer, x, layer.bias), layer(x))
    assert layer.packed_weight.is_mkldnn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_rough_layer_is_near_the_exact_one_and_follows_a_weight_update(dtype):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(32, 16, bias=False, dtype=dtype), torch.randn(6, 32, dtype=dtype)
    for _ in range(2):
        layer.weight.data.normal_()
        pack_weights(layer)
        torch.testing.assert_close(
            rough_linear(x, layer.weight).to(dtype), layer(x), atol=0.1, rtol=0
        )
