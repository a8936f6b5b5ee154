"""What the kernels share: the history table, the survival scale and the choice of twin."""

from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

# Stands where a chain has ended, and in a history for ids that the target cannot embed.
NO_TOKEN = tl.constexpr(-1)

# Survivals are compared as whole levels. Integer sums do not depend on their order, so a kernel,
# its twin and every tensor-parallel rank make the same choice from the same survivals.
LEVEL_BITS = tl.constexpr(12)
TOP_LEVEL = tl.constexpr(2**LEVEL_BITS.value - 1)


class History(NamedTuple):
    """Each request's own tokens, by request-pool row. What lies past `length` is never read."""

    tokens: Tensor  # int32 [pool, capacity]
    length: Tensor  # int32 [pool]; the last token is the step's anchor
    limit: Tensor  # int32 [pool]; the length at which the request must end
    cursor: Tensor  # int32 [pool]; where its last long copy stopped reading


def level_torch(survival: Tensor) -> Tensor:
    return (survival * TOP_LEVEL.value).to(torch.int32)


@triton.jit
def level(survival: tl.tensor) -> tl.tensor:
    return (survival * TOP_LEVEL).to(tl.int32)


def dispatch(kernel: Callable[P, R], twin: Callable[P, R]) -> Callable[P, R]:
    """The kernel on a GPU or under TRITON_INTERPRET=1, else its twin."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        on_gpu = any(isinstance(arg, Tensor) and arg.is_cuda for arg in (*args, *kwargs.values()))
        return (kernel if on_gpu or triton.knobs.runtime.interpret else twin)(*args, **kwargs)

    return call
