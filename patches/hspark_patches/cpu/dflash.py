"""Lets DFlash2 run on the CPU platform. Goes when SGLang asks the device, not the import."""

import torch

from sglang_hspark.hooks import Hook

HOOKS = [Hook("srt.models.dflash._radix_topk", "replace", torch.topk)]
