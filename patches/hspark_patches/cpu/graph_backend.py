"""A graph backend that records, so that SGLang's own runner captures and replays on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sglang.srt.model_executor.runner_backend.base_cuda_graph_backend import BaseCudaGraphBackend
from sglang.srt.runtime_context import get_flags

from hspark_patches.cpu.recording import Recording


def build_runner(model_runner: Any) -> Any:
    """The runner that a GPU would get. We come here by claiming to want torch.compile."""
    get_flags().capture.enable_torch_compile = False
    return model_runner._decode_cuda_graph_runner_cls()(model_runner)


class RecordingBackend(BaseCudaGraphBackend):
    def __init__(self, runner: Any, *, enable_memory_saver: bool = False) -> None:
        self._graphs: dict[Any, tuple[Recording, Any]] = {}

    def capture_session(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def replay_session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capture_one(
        self,
        shape_key: Any,
        forward_fn: Callable[[], Any],
        capture_inputs: Any = None,
        post_warmup_hook: Callable[[], None] | None = None,
    ) -> None:
        forward_fn()
        if post_warmup_hook is not None:
            post_warmup_hook()
        recording = Recording()
        self._graphs[shape_key] = recording, recording.capture(forward_fn)

    def can_run(self, forward_batch: Any, shape_key: Any) -> bool:
        return shape_key in self._graphs

    def replay(self, shape_key: Any, static_forward_batch: Any, **kwargs: Any) -> Any:
        recording, output = self._graphs[shape_key]
        recording.replay()
        return output

    def cleanup(self) -> None:
        self._graphs.clear()
