"""Keeps the token ids and the last event of each reply in SGLang's benchmark client.

The client keeps only text, and takes a stream that ends in an error for a full answer. Only
`hspark bench` applies this. It goes when `RequestFuncOutput` has the ids and the finish reason.
"""

from typing import Any

from sglang_hspark.hooks import Hook


def _keep_event(_: None, event: dict[str, Any], output: Any) -> None:
    output.last_event = event
    ids = vars(output).setdefault("output_ids", [])
    if new := event.get("output_ids"):  # all so far, or under incremental streaming the new ones
        ids[max(event["meta_info"]["completion_tokens"] - len(new), 0) :] = new


HOOKS = [Hook("benchmark.serving._record_server_prompt_len", "after", _keep_event)]
