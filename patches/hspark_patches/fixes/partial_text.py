"""Sends on no text that a later chain would have to take back.

SGLang holds back the start of a stop string only in streams, and only if it ends in a whole
character. And when two chains in a row end inside a character, its detokenizer can send the same
text twice. This goes when it holds back both kinds of unfinished text everywhere, and sends an
unstreamed reply on whenever it has passed a multiple of its interval.
"""

from collections.abc import Callable
from typing import Any

from sglang_hspark.hooks import Hook

UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def _hold_unstreamed(original: Callable[..., None], accumulator: Any, *, req: Any) -> None:
    """An unstreamed reply goes to the detokenizer in parts too, and an abort may return no more
    than those. SGLang sends one at each multiple of an interval, which chains jump over."""
    interval, length = accumulator.default_force_stream_interval, len(req.output_ids)
    if req.stream or req.finished():
        original(accumulator, req=req)
    elif (
        length // interval > req.send_token_offset // interval
        and not req.check_match_stop_str_prefix()
    ):
        accumulator.default_force_stream_interval = length
        original(accumulator, req=req)
        accumulator.default_force_stream_interval = interval


def _may_start_a_stop(found: bool, req: Any) -> bool:
    stops = req.sampling_params.stop_strs or ()
    return found or (not all(map(str.isascii, stops)) and req.tail_str().endswith(UNFINISHED))


def _whole_characters(text: str) -> str:
    return text.rstrip(UNFINISHED)


HOOKS = [
    Hook(
        "srt.managers.scheduler_components.output_streamer._GenerationStreamAccumulator.accept",
        "around",
        _hold_unstreamed,
    ),
    Hook("srt.managers.schedule_batch.Req.check_match_stop_str_prefix", "after", _may_start_a_stop),
    Hook("srt.managers.detokenizer_manager.find_printable_text", "replace", _whole_characters),
]
