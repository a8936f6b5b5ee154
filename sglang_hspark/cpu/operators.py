"""The CPU platform's kernels. As on a GPU, one may read a length that its caller does not know."""

from collections.abc import Callable

import torch
from torch import Tensor

_library = torch.library.Library("hspark", "DEF")


def opaque(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes it one operator. `torch.library.custom_op` would, but is too slow for every layer."""
    name = kernel.__name__
    _library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.hspark, name).default
