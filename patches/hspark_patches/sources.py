"""Reports the tokens' sources in meta_info as three counts.

SGLang would repeat the whole list of labels in every streamed chunk. This goes when customised
info can be summed.
"""

from collections.abc import Callable
from typing import Any

from hspark_patches.hooks import Hook
from sglang_hspark.options import SOURCES, SOURCES_KEY


def _count(
    original: Callable[[dict[str, Any], Any, str, list[Any]], None],
    meta_info: dict[str, Any],
    state: Any,
    key: str,
    values: list[Any],
) -> None:
    if key != SOURCES_KEY:
        return original(meta_info, state, key, values)
    so_far = getattr(state, SOURCES_KEY, dict.fromkeys(SOURCES, 0))
    meta_info[key] = {source: count + values.count(source) for source, count in so_far.items()}
    setattr(state, SOURCES_KEY, meta_info[key])


HOOKS = [
    Hook(
        "srt.managers.tokenizer_manager.TokenizerManager._accumulate_request_meta_info",
        "around",
        _count,
    )
]
