"""Requests as data, and replies reduced to what a client can tell apart."""

import json
from collections import defaultdict
from typing import NamedTuple

import pytest

CHAT = "/v1/chat/completions"
LOGPROB_ROUNDING = 1e-3  # float32, on logits of up to 40


class Request(NamedTuple):
    path: str
    body: dict

    def having(self, **fields):
        return Request(self.path, self.body | fields)


def generate(prompt, tokens, **sampling):
    """`prompt` is text or ids."""
    sampling = {"temperature": 0, "max_new_tokens": tokens, **sampling}
    key = "text" if isinstance(prompt, str) else "input_ids"
    return Request("/generate", {key: prompt, "sampling_params": sampling})


def chat(prompt, tokens, **fields):
    messages = [{"role": "user", "content": prompt}]
    body = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": tokens}
    return Request(CHAT, body | fields)


class Answer(NamedTuple):
    exact: dict  # tokens, text, finish reason and usage; for chat, reasoning and calls too
    logprobs: list
    info: dict  # what may differ between servers


def assert_same(got, wanted):
    assert got.exact == wanted.exact
    assert got.logprobs == pytest.approx(wanted.logprobs, abs=LOGPROB_ROUNDING)


def ask(live, request):
    path, body = request.path, dict(request.body)
    if not body.pop("stream", False):
        events = [live.server.post(path, **body).json()]
    else:
        usage = {"stream_options": {"include_usage": True}} if path == CHAT else {}
        events = list(live.server.stream(path, **body, **usage))
    return _from_chat(events) if path == CHAT else from_generate(events[-1])


def from_generate(reply):
    info = reply["meta_info"]
    entries = [*info.get("output_token_logprobs", [])]
    for kind in ("output_top_logprobs", "output_token_ids_logprobs"):
        entries += [entry for row in info.get(kind, []) for entry in row]
    exact = {
        "tokens": reply["output_ids"],
        "text": reply["text"],
        "finish": info["finish_reason"],
        "usage": {k: info.get(f"{k}_tokens") for k in ("prompt", "completion", "reasoning")},
        "scored": [entry[1] for entry in entries],
    }
    return Answer(exact, [entry[0] for entry in entries], info)


def _from_chat(events):
    """Assembles the choices as a client would, from a whole reply or from its chunks."""
    choices, scored = defaultdict(lambda: defaultdict(str)), defaultdict(list)
    for part in (part for event in events for part in event["choices"]):
        choice, said = choices[part["index"]], part.get("delta") or part.get("message") or {}
        choice["text"] += said.get("content") or ""
        choice["reasoning"] += said.get("reasoning_content") or ""
        for place, call in enumerate(said.get("tool_calls") or []):
            for field in ("name", "arguments"):
                number = call["index"] if "delta" in part else place
                choice[f"{field} {number}"] += call["function"][field] or ""
        if part["finish_reason"]:
            choice["finish"] = json.dumps([part["finish_reason"], part["matched_stop"]])
        for entry in (part.get("logprobs") or {}).get("content", []):
            scored[part["index"]] += [entry, *entry["top_logprobs"]]
    entries = [entry for index in sorted(scored) for entry in scored[index]]
    usage = events[-1]["usage"]
    exact = {
        "choices": [dict(choices[index]) for index in sorted(choices)],
        "usage": {name: count for name, count in usage.items() if name.endswith("_tokens")},
        "scored": [(entry["token"], entry["bytes"]) for entry in entries],
    }
    return Answer(exact, [entry["logprob"] for entry in entries], usage)
