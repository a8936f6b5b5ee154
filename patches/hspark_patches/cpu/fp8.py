"""Serves dense FP8 weights on the CPU platform, by widening them once they are loaded.

SGLang's FP8 kernels need a GPU or its own CPU engine. This goes when it has a torch fallback.
"""

from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor

from sglang_hspark.hooks import Hook

FP8 = torch.float8_e4m3fn


def _scale(method: Any, layer: Any) -> Tensor:
    """Of each stored weight, or of its row."""
    if not method.block_quant:
        return layer.weight_scale.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
    (rows, columns), (high, wide) = layer.weight.shape, method.weight_block_size
    scale = layer.weight_scale_inv.repeat_interleave(high, 0).repeat_interleave(wide, 1)
    return scale[:rows, :columns]


def _widen(method: Any, layer: Any) -> None:
    weight = layer.weight.data
    if weight.dtype == FP8:
        scale = _scale(method, layer)
    else:  # --quantization fp8 on a wider checkpoint
        scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
        weight = (weight / scale).to(FP8)
    layer.weight.data = (weight.float() * scale).to(layer.orig_dtype)
    layer.quant_method = UnquantizedLinearMethod()


_MODULE = "srt.layers.quantization.fp8"
HOOKS = [
    Hook(f"{_MODULE}.Fp8LinearMethod.process_weights_after_loading", "replace", _widen),
    Hook(
        f"{_MODULE}.Fp8Config.get_supported_act_dtypes",
        "after",
        lambda dtypes, *_: [*dtypes, torch.float32],
    ),
]
