"""Mixed chunks, the hierarchical cache, block verification, and prefill on another server."""

import json
import socket
from contextlib import ExitStack
from itertools import count

import pytest

from scenarios.pair import FREE_ROWS, Pair, ask_all, assert_long_chains, live_hybrid, spans
from scenarios.pool import SMALL_POOL, assert_every_slot_is_back
from scenarios.traffic import greedy_requests
from support.answers import ask, assert_same, generate
from support.copier import BLANK, PERIOD, letters, prompt_for
from support.live import together

pytestmark = pytest.mark.slow
# Ends the server if the lookup's history of a request that copies letters has lost a token.
WHOLE_HISTORY = f"""__import__('time').sleep(0.02) or 1 / (
    (text := policy.history.tokens)[pool_indices, (end := policy.history.length[pool_indices] - 1)]
    .equal(text[pool_indices, end - {PERIOD}])
)"""


class TestOneServer:
    @pytest.fixture(scope="class")
    @classmethod
    def both(cls, pair, copier, tmp_path_factory):
        flags = "--enable-mixed-chunk", "--chunked-prefill-size", 64, *SMALL_POOL
        flags += "--enable-hierarchical-cache", "--hicache-ratio", 8
        flags += ("--speculative-use-block-verification",)
        options = {"curve": FREE_ROWS, "WHOLE_CHAINS": "1", "DRAFTS": "1"}
        with live_hybrid(tmp_path_factory.mktemp("mixed"), copier, *flags, **options) as server:
            yield Pair(pair.plain, server)

    def test_requests_run_on_beside_a_prefill(self, both):
        requests = [generate(letters(300, seed), 500) for seed in range(5)]
        (both.hybrid.folder / "plant").write_text(WHOLE_HISTORY)
        answers, steps = both.same(*requests)
        (both.hybrid.folder / "plant").unlink()
        # Each token that no step gave is the target's own.
        unchained = [
            own.info["hspark_sources"]["target"] - sum(own.info["hspark"]["chains"].values())
            for own in answers
        ]
        assert max(unchained) > 10
        for own in answers:
            assert sum(own.info["hspark_sources"].values()) == 500
            assert any(last - first > 100 for first, last in spans(steps, own.info["id"]))

    def test_mixed_traffic(self, both):
        """With nothing to copy, a penalty that missed the step in flight changes the text."""
        penalised = [
            generate(letters(9, seed) + BLANK * PERIOD, 40, presence_penalty=2.0)
            for seed in range(6)
        ]
        both.same(*penalised, *greedy_requests(32))
        assert_every_slot_is_back(both.hybrid)

    def test_the_kv_of_both_models_comes_back_from_the_host(self, both):
        request = generate(letters(400, 9) + prompt_for(BLANK * 9), 100)
        (first,), _ = both.same(request)
        ask_all(both.hybrid, [generate(letters(900, seed), 1) for seed in range(10, 16)])
        (again,), _ = both.same(request)
        assert again.info["cached_tokens_details"]["host"] > 600
        drafts = map(json.loads, (both.hybrid.folder / "drafts.jsonl").read_text().splitlines())
        earliest = {rid: draft for rid, _, *draft in reversed([*drafts])}
        (tokens, confidence), usual = earliest[again.info["id"]], earliest[first.info["id"]]
        assert (tokens, confidence) == (usual[0], pytest.approx(usual[1], rel=1e-3))


def test_a_decode_server_goes_on_from_a_prefill_server(pair, copier, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, rooms = free.getsockname()[1], count(1)

    def server(mode, *flags, **options):
        (folder := tmp_path / mode).mkdir()
        flags += "--disaggregation-mode", mode, "--disaggregation-bootstrap-port", port
        options |= {"TRANSFER": "1", "SGLANG_HOST_IP": "127.0.0.1"}
        return live_hybrid(folder, copier, *flags, **options)

    def route(request):
        """As SGLang's router does."""
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}
        request = request.having(bootstrap_room=next(rooms), **room)
        return together(lambda live: ask(live, request), (prefill, decode))[1]

    requests = [generate(prompt_for("a~c 123 " * 3, seed), 600) for seed in range(4)]
    requests += [own for own in greedy_requests(32) if not own.body.get("return_logprob")]
    with ExitStack() as stack:
        servers = (
            server("prefill", "--chunked-prefill-size", 192),
            server("decode", SGLANG_TEST_RETRACT="1", SGLANG_TEST_RETRACT_INTERVAL="7"),
        )
        prefill, decode = together(stack.enter_context, servers)
        with decode.steps() as steps:
            answers = together(route, requests)
        assert_every_slot_is_back(decode)
    for got, wanted in zip(answers, ask_all(pair.plain, requests), strict=True):
        assert_same(got, wanted)
    assert_long_chains(steps)
    assert any(own.info.get("num_retractions") for own in answers)
    for own in answers[:4]:
        assert sum(own.info["hspark_sources"].values()) == 600
        assert own.info["hspark_sources"]["copy"] > 300
