"""Requests that are cut off, and the KV pool that they must leave empty."""

import time

from support.answers import from_generate

SMALL_POOL = "--max-total-tokens", 4096, "--schedule-conservativeness", 0.1
# Requests are admitted as if they would write next to nothing, so the pool must overflow.
OVERBOOKED = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "8"}


def cut_off(live, request, after, abort):
    """Streams `after` tokens, then aborts or hangs up. Returns the last that was heard."""
    events = live.server.stream(request.path, **request.body)
    for event in events:
        if len(event["output_ids"]) >= after:
            break
    if abort:
        live.server.post("/abort_request", rid=event["meta_info"]["id"])
        *_, event = event, *events
    events.close()
    return from_generate(event)


def assert_every_slot_is_back(live):
    """Free, or in the prefix cache with no lock on it. An idle server also checks that itself."""
    for _ in range(300):
        (load,) = live.server.http.get(live.server.url + "/v1/loads").json()["loads"]
        busy = load["num_running_reqs"], load["num_waiting_reqs"], load["num_used_tokens"]
        if busy == (0, 0, 0):
            break
        time.sleep(0.1)
    assert busy == (0, 0, 0)
    assert live.server.is_ready()
