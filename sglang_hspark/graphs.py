"""Captures our own functions with SGLang's graph backend."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.distributed.parallel_state import graph_capture
from sglang.srt.runtime_context import get_exec


def batch_sizes(most: int) -> list[int]:
    """Those that the launch asks graphs for, in rising order, where `most` requests can run."""
    return sorted({min(size, most) for size in get_exec().graph.cuda_graph_config.decode.bs})


@contextmanager
def capturing(backend: Any, stream: Any) -> Iterator[Callable[[Hashable, Callable[[], Any]], None]]:
    """A capture first runs its function, so that must do no harm."""
    with graph_capture(stream=stream), backend.capture_session(stream):
        yield backend.capture_one
