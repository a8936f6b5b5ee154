"""Request features on real weights, against plain decoding.

In 16 bits two right servers can part at a near tie. So plain decoding also gives its likeliest
tokens at each position, after penalties, biases and grammars, and they say whether it was one.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import msgspec

from benchmarks.gpu_report.figures import Compared
from sglang_hspark.bench.agreement import near_tie_in
from sglang_hspark.bench.workloads import SAMPLES
from sglang_hspark.cli.common import served_tokenizer
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.errors import ServerError
from sglang_hspark.replay.requests import read_requests
from sglang_hspark.server import Server, cause_of

RUNNERS_UP = 8
PROMPTS = 2  # of each sample
LOGPROB_SLACK = 2  # near ties, since the logit and the normaliser are both rounded
NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
# Sampling parameters, but for the keys of REQUEST_FIELDS. The sampled ones keep one token alone.
FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "stream": {"stream": True},
    "chat API, streamed": {"chat": True},
    "logprobs": {"return_logprob": True},
    "limit": {"max_new_tokens": 21},
    "stop string": {"stop": ["in ", " is"]},
    "stop regex": {"stop_regex": r"\w+\(\w|\. "},
    "stop token": {"stop_token_ids": [28, 727]},  # "," and "):"
    "ignore_eos": {"ignore_eos": True},
    "min_new_tokens": {"min_new_tokens": 20, "stop_token_ids": [198]},  # a line's end
    "frequency penalty": {"frequency_penalty": 0.2},
    "presence penalty": {"presence_penalty": 0.5},
    "repetition penalty": {"repetition_penalty": 1.1},
    "logit bias": {"logit_bias": {"198": -4.0, "28": 3.0}},
    "regex": {"regex": r"[^q]+"},
    "JSON schema": {"json_schema": json.dumps(NAME)},
    "top-p": {"temperature": 1, "top_p": 1e-6},
    "min-p": {"temperature": 1, "min_p": 0.999},
    "prediction": {"custom_params": {"prediction": "def top_terms(path, limit=10):\n    counts"}},
}
REQUEST_FIELDS = ("stream", "return_logprob")


class Reply(msgspec.Struct):
    tokens: list[int | str] = []  # ids, or the chat API's texts
    ending: Any = None  # the text, and the reason that it ended
    logprobs: list[float] = []
    likeliest: list[list[tuple[int | str, float]]] = []  # at each position
    error: str | None = None


Replies = dict[str, list[Reply]]


def ask_all(server: Server, tokens: int, ranked: bool) -> Replies:
    """The requests of a feature run together, after those of the one before. So all but the first
    find their prompts in the prefix cache, and those that need no eager stage run in graphs."""
    tokenizer = served_tokenizer(SMALL_MODEL, [])
    prompts = [
        (request.prompt_ids(tokenizer, place), request.messages)
        for sample in SAMPLES
        for place, request in list(read_requests(sample).items())[:PROMPTS]
    ]

    def ask(case: tuple[dict[str, Any], tuple[list[int], Any]]) -> Reply:
        feature, (ids, messages) = case
        try:
            if "chat" in feature:
                return _chat(server, messages, tokens)
            return _generate(server, ids, {"max_new_tokens": tokens} | feature, ranked)
        except ServerError as error:
            return Reply(error=cause_of(error))

    with ThreadPoolExecutor(len(prompts)) as pool:
        return {
            name: list(pool.map(ask, product([own], prompts))) for name, own in FEATURES.items()
        }


def _generate(server: Server, ids: list[int], feature: dict[str, Any], ranked: bool) -> Reply:
    sampling = {"temperature": 0} | feature
    body = {field: sampling.pop(field, False) for field in REQUEST_FIELDS}
    body |= {"return_logprob": True, "top_logprobs_num": RUNNERS_UP} if ranked else {}
    body |= {"input_ids": ids, "sampling_params": sampling}
    if body.pop("stream"):
        *_, reply = server.stream("/generate", **body)
    else:
        reply = server.post("/generate", **body).json()
    info = reply["meta_info"]
    return Reply(
        reply["output_ids"],
        [reply["text"], info["finish_reason"]],
        [entry[0] for entry in info.get("output_token_logprobs", [])],
        [_possible(row, 1, 0) for row in info.get("output_top_logprobs", [])],
    )


def _chat(server: Server, messages: Any, tokens: int) -> Reply:
    body = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": tokens}
    events = server.stream("/v1/chat/completions", **body, logprobs=True, top_logprobs=RUNNERS_UP)
    parts = [part for event in events for part in event["choices"]]
    entries = [entry for part in parts for entry in (part.get("logprobs") or {}).get("content", [])]
    return Reply(
        [entry["token"] for entry in entries],
        ["".join(part["delta"].get("content") or "" for part in parts), parts[-1]["finish_reason"]],
        [entry["logprob"] for entry in entries],
        [_possible(entry["top_logprobs"], "token", "logprob") for entry in entries],
    )


def _possible(entries: list[Any], token: int | str, logprob: int | str) -> list[Any]:
    """A token that a grammar rules out has no logprob."""
    return [(entry[token], entry[logprob]) for entry in entries if entry[logprob] is not None]


def compare_all(ours: Replies, plain: Replies, dtype: str) -> list[Compared]:
    results = []
    for name, replies in ours.items():
        found = [
            compare(*pair, near_tie_in(dtype)) for pair in zip(replies, plain[name], strict=True)
        ]
        faults = [words for agrees, words in found if not agrees]
        details = faults or [words for _, words in found if words] or ["same"]
        results.append(Compared(name, not faults, "; ".join(dict.fromkeys(details))))
    return results


def compare(ours: Reply, plain: Reply, near_tie: float) -> tuple[bool, str]:
    """Whether they agree, and what there is to say. Nothing after a near tie can be compared."""
    if ours.error or plain.error:
        return False, ours.error or f"plain decoding failed: {plain.error}"
    for at, (got, wanted) in enumerate(zip(ours.tokens, plain.tokens, strict=False)):
        if got != wanted:
            logprobs = dict(reversed(plain.likeliest[at]))
            gap = plain.logprobs[at] - logprobs.get(got, -float("inf"))
            if gap <= near_tie:
                return True, f"near tie at token {at}"
            return False, f"token {at} is {got!r} for {wanted!r}, a logprob gap of {gap:.3g}"
        if ours.logprobs and abs(ours.logprobs[at] - plain.logprobs[at]) > LOGPROB_SLACK * near_tie:
            return False, f"logprob {at} is {ours.logprobs[at]:.3f}, not {plain.logprobs[at]:.3f}"
    if (ours.tokens, ours.ending) != (plain.tokens, plain.ending):
        return False, f"it ends otherwise, after {len(ours.tokens)} tokens for {len(plain.tokens)}"
    return True, ""
