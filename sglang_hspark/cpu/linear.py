"""Dense layers on weights that oneDNN has laid out for its kernels ahead of time.

At the few rows of a decode step, that is two to three times as fast as `F.linear`. The price is
a second copy of each weight: SGLang slices, shares and updates the plain one.
"""

import os
from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from torch import Tensor

TYPICAL_ROWS = 16
# oneDNN keeps a kernel for each shape and row count. Chains and prompts have so many row counts
# that its own limit of 1,024 lets a server grow for thousands of requests.
KERNELS_KEPT = 256


class _Packed:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.to(layer.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, layer.packed_weight, bias, "none", [], "")


class PackedLinear(_Packed, UnquantizedLinearMethod):
    pass


class PackedHead(_Packed, UnquantizedEmbeddingMethod):
    pass


def _can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def pack_weights(model: torch.nn.Module) -> None:
    """Call it again whenever the weights change."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KERNELS_KEPT))
    head = getattr(model, "lm_head", None)
    layer: Any
    for layer in model.modules():
        packed = PackedHead if layer is head else PackedLinear
        plain = UnquantizedEmbeddingMethod if layer is head else UnquantizedLinearMethod
        method = type(getattr(layer, "quant_method", None))
        if method in (plain, packed) and _can_pack(layer.weight.dtype):
            weight = layer.weight.detach()
            layer.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
            layer.quant_method = packed()
