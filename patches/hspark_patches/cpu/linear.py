"""Dense layers on weights that oneDNN has laid out for its kernels ahead of time.

At the few rows of a decode step, that is two to three times as fast as `F.linear`. The price is
a second copy of each weight: SGLang slices, shares and updates the plain one.
"""

import os
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
)
from torch import Tensor

TYPICAL_ROWS = 16
# oneDNN keeps a kernel for each shape and row count. Chains and prompts have so many row counts
# that its own limit of 1,024 lets a server grow for thousands of requests.
KERNELS_KEPT = 256
NATIVE_BFLOAT16 = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _Packed:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _linear(x.to(layer.weight.dtype), layer.packed_weight, bias)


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


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)


def rounds(weight: Tensor) -> bool:
    """Whether `rough_linear` takes it down to bfloat16, which is slow where it is emulated."""
    return weight.dtype == torch.float32 and NATIVE_BFLOAT16 and _can_pack(torch.bfloat16)


@cache
def _rough(weight: Tensor, outputs: int | None) -> Tensor:
    weight = weight[:outputs].to(torch.bfloat16 if rounds(weight) else weight.dtype)
    return _pack(weight) if _can_pack(weight.dtype) else weight


def rough_linear(x: Tensor, weight: Tensor, outputs: int | None = None) -> Tensor:
    """The first `outputs`, or all, in the quickest dtype: for results that need not be exact."""
    weight = _rough(weight, outputs)
    return (_linear if weight.is_mkldnn else F.linear)(x.to(weight.dtype), weight, None)


def pack_weights(model: torch.nn.Module) -> None:
    """Call it again whenever the weights change."""
    _rough.cache_clear()
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KERNELS_KEPT))
    head = getattr(model, "lm_head", None)
    layer: Any
    for layer in model.modules():
        packed = PackedHead if layer is head else PackedLinear
        plain = UnquantizedEmbeddingMethod if layer is head else UnquantizedLinearMethod
        method = type(getattr(layer, "quant_method", None))
        if method is packed:  # in place, for the graphs that have recorded it
            layer.packed_weight.copy_(_pack(layer.weight))
        # A recurrent layer holds its convolution's weight in a linear layer.
        elif method is plain and layer.weight.dim() == 2 and _can_pack(layer.weight.dtype):
            layer.packed_weight, layer.quant_method = _pack(layer.weight), packed()
