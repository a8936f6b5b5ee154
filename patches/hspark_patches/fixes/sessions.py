"""Keeps a streaming session from taking a reserved KV slot for a written one.

When a turn ends, SGLang counts its last token as cached if that token has a slot. In plain decoding
a token gets its slot only when its KV is written. We reserve slots ahead, so the next turn would
read whatever another request left there. This goes when the session trusts `kv_committed_len`.
"""

from collections.abc import Callable
from typing import Any

from sglang_hspark.hooks import Hook


def _keep_only_written(original: Callable[[Any, Any], bool], sessions: Any, req: Any) -> bool:
    kv, written = req.kv, req.kv.kv_committed_len
    if kept := original(sessions, req):
        kv.kv_committed_len = min(kv.kv_committed_len, written)
    return kept


_SESSIONS = "srt.session.streaming_session.StreamingSession"
HOOKS = [Hook(f"{_SESSIONS}.try_cache_finished_req", "around", _keep_only_written)]
