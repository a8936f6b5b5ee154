"""Turns away, with a 400, requests for per-token outputs that our step does not produce."""

from typing import Any

from hspark_patches.hooks import Hook


def _validate(refusal: str | None, req: Any, enable_overlap: bool) -> str | None:
    if req.return_sampling_mask:
        return "HYBRID_SPARK does not support return_sampling_mask."
    return refusal


HOOKS = [Hook("srt.speculative.dflash_utils.validate_dflash_request", "after", _validate)]
