from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from sglang_hspark.cpu.linear import pack_weights, rough_linear


@pytest.mark.parametrize(
    ("filling", "computed"),
    [(None, 6), ((6, 6), 6), ((6, 2), 2), ((3, 2), 6)],
    ids=["no tier", "full", "empty rows", "rows that are not the tier's"],
)
@torch.no_grad()
def test_a_dense_layer_skips_the_empty_rows_of_a_tier_and_no_others(filling, computed):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(32, 16), torch.randn(6, 32)
    layer.quant_method = UnquantizedLinearMethod()
    pack_weights(layer)
    backend = SimpleNamespace(filling=filling and (filling[0], torch.tensor(filling[1])))
    with forward_context(ForwardContext(backend)):
        out = layer.quant_method.apply(layer, x, layer.bias)
    torch.testing.assert_close(out[:computed], layer(x)[:computed])
    assert out.shape == (6, 16)
    assert (out[computed:] == 0).all()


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
