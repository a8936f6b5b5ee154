"""Runs a kernel beside its twin."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

R = TypeVar("R")


def compared(
    kernel: Callable[..., Any],
    twin: Callable[..., R],
    *args: Any,
    device: torch.device | str,
    atol: float = 0,
    rtol: float = 0,
) -> R:
    """The twin's result for `args` on the CPU, once the kernel's for a copy on `device` is seen
    to equal it. Both must leave their inputs alike. Only floats get the tolerance."""
    copies = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), args)
    got, wanted = (kernel(*copies), copies), (twin(*args), args)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        if isinstance(theirs, Tensor):
            rounds = theirs.is_floating_point()
            torch.testing.assert_close(
                ours.cpu(),
                theirs,
                atol=atol * rounds,
                rtol=rtol * rounds,
                equal_nan=True,
                msg=lambda cause: f"{kernel.__name__} differs from its twin: {cause}",
            )
    return wanted[0]
