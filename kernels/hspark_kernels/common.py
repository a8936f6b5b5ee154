"""What the kernels share: the history table, the survival scale, and how a twin is run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, ParamSpec, TypeVar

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
    """Each request's own tokens, by pool index. Position 0 is its prompt's first token, and
    its prediction and respellings lie before that. Only `start` to `length` is read."""

    table: Tensor  # int32 [pool, room + capacity]
    start: Tensor  # int32 [pool]; from -room to 0
    prompt: Tensor  # int32 [pool]; the position at which the output begins
    length: Tensor  # int32 [pool]; the last token is the step's anchor
    limit: Tensor  # int32 [pool]; the length at which the request must end
    cursor: Tensor  # int32 [pool]; where its last long copy stopped reading
    mark: Tensor  # int32 [pool]; the position in the output that the cursor stood for
    width: Tensor  # int32 [pool]; the most rows that it may have in this step
    copies: Tensor  # int32 [pool]; 0: it copies nothing, 1: it does, 2: it also resumes
    room: int

    @classmethod
    def empty(cls, pool: int, room: int, capacity: int, device: torch.device) -> "History":
        """A history always has an anchor, so these are one token long."""
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        start, prompt, limit, cursor, mark = (zeros(pool) for _ in range(5))
        length, width, copies = (zeros(pool) + value for value in (1, capacity, 1))
        table = zeros(pool, room + capacity)
        return cls(table, start, prompt, length, limit, cursor, mark, width, copies, room)

    @property
    def tokens(self) -> Tensor:
        """The prompt, then the output: a view of int32 [pool, capacity]."""
        return self.table[:, self.room :]


def level_torch(survival: Tensor) -> Tensor:
    return (survival * TOP_LEVEL.value).to(torch.int32)


@triton.jit
def level(survival: tl.tensor) -> tl.tensor:
    return (survival * TOP_LEVEL).to(tl.int32)


_library = torch.library.Library("hspark", "DEF")


def opaque(function: Callable[..., R]) -> Callable[..., R]:
    """Makes torch code one operator, which like a kernel may read a length that its caller does not
    know. `torch.library.custom_op` does that too, but is slow to call."""
    name = function.__name__
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    return getattr(torch.ops.hspark, name).default


_routes: list[Callable[..., Any]] = []


@contextmanager
def routed(route: Callable[..., Any]) -> Iterator[None]:
    """Within the block, a dispatched call becomes `route(kernel, twin, *args)`."""
    _routes.append(route)
    try:
        yield
    finally:
        _routes.pop()


def dispatch(kernel: Callable[P, R], twin: Callable[P, R]) -> Callable[P, R]:
    """The kernel on a GPU or under TRITON_INTERPRET=1, else its twin."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _routes:
            return _routes[-1](kernel, twin, *args, **kwargs)
        given = (arg[0] if isinstance(arg, tuple) else arg for arg in (*args, *kwargs.values()))
        on_gpu = any(isinstance(arg, Tensor) and arg.is_cuda for arg in given)
        return (kernel if on_gpu or triton.knobs.runtime.interpret else twin)(*args, **kwargs)

    return call
