"""On a GPU, a few seconds at start-up that compare our device code with what it must equal."""

from collections.abc import Sequence
from typing import Any

import torch

from sglang_hspark.errors import LaunchError
from sglang_hspark.policy.policy import Shape


def self_check(shape: Shape, dtype: torch.dtype, backends: Sequence[Any]) -> None:
    try:
        for backend in backends:
            getattr(backend, "check", lambda: None)()
    except AssertionError as error:
        raise LaunchError(
            f"the start-up self-check failed: {error}",
            "install the pinned torch, Triton and FlashInfer, and report it if it fails again",
        ) from error
