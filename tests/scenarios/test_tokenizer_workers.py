"""With several tokenizer workers, each has our request fields and fixes."""

import re

import pytest

from scenarios.pair import ask_all, live_hybrid
from scenarios.traffic import greedy_requests, torn_characters
from sglang_hspark.errors import ServerError
from sglang_hspark.server import connect
from support.answers import ask, assert_same, chat, generate
from support.copier import prompt_for
from support.live import Live

pytestmark = pytest.mark.slow
PROMPT = prompt_for("one two three")


def check_fields(live):
    reply = ask(live, generate(PROMPT, 100))
    assert reply.info["hspark_sources"]["copy"] > 50
    predicted = chat(PROMPT, 100, prediction={"type": "content", "content": PROMPT[:60]})
    usage = live.server.post(predicted.path, **predicted.body).json()["usage"]
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == 60
    for field, bad in {
        "text": generate("", 5),
        "hspark_cpy": generate(PROMPT, 5, custom_params={"hspark_cpy": False}),
    }.items():
        with pytest.raises(ServerError, match=f"400.*{field}"):
            ask(live, bad)


def test_every_worker_serves_as_the_only_one_would(pair, copier, tmp_path):
    flags = "--tokenizer-worker-num", 2, "--enable-http-worker-reuseport"
    # On a busy machine, uvicorn would end each worker while it is still importing SGLang.
    patience = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}
    with live_hybrid(tmp_path, copier, *flags, watched=False, **patience) as hybrid:
        requests = [*greedy_requests(24), torn_characters()[0].having(stream=True)]
        answers = ask_all(hybrid, requests)
        for got, wanted in zip(answers, ask_all(pair.plain, requests), strict=True):
            assert_same(got, wanted)
        for _ in range(30):  # each connection goes to either worker
            with connect(hybrid.server.url) as server:
                check_fields(Live(server, tmp_path, graphs=False))
    log = (tmp_path / "server.log").read_text()
    assert len(set(re.findall(r"multi-tokenizer worker process (\d+)", log))) == 2
