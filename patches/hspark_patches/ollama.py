"""Sends the text of a stream's last chunk on Ollama's endpoints.

SGLang answers that chunk with an empty closing message, which here would lose a whole chain. So the
chunk is shown to it twice, at first as unfinished. This goes when the closing message has the text.
"""

import copy
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any

from hspark_patches.hooks import Hook


def _stream(original: Callable[..., Any], serving: Any, *args: Any, **kwargs: Any) -> Any:
    async def generate_request(*request: Any) -> AsyncIterator[dict[str, Any]]:
        async for chunk in serving.tokenizer_manager.generate_request(*request):
            if chunk["meta_info"]["finish_reason"] is not None:
                yield {"text": chunk["text"]}
            yield chunk

    stand_in = copy.copy(serving)
    stand_in.tokenizer_manager = SimpleNamespace(generate_request=generate_request)
    return original(stand_in, *args, **kwargs)


HOOKS = [
    Hook(f"srt.entrypoints.ollama.serving.OllamaServing._stream_{kind}_response", "around", _stream)
    for kind in ("chat", "generate")
]
