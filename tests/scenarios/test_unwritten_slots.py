"""Nothing reads a KV slot before it is written: here every new slot is filled with NaN."""

import pytest

from scenarios.pair import Pair, live_hybrid
from scenarios.pool import OVERBOOKED, SMALL_POOL
from scenarios.traffic import greedy_requests
from support.answers import LOGPROB_ROUNDING, ask, generate
from support.copier import PERIOD, prompt_for
from support.live import together

pytestmark = pytest.mark.slow
# Each turn ends in its own way: in its prefill, after a step, at a limit in a chain, or at a stop.
TURNS = [(1, {}), (2, {}), (0, {}), (60, {}), (200, {"stop": "STOP"}), (3, {})]


@pytest.fixture(scope="module")
def poisoned(pair, copier, tmp_path_factory):
    flags = "--enable-streaming-session", "--chunked-prefill-size", 192, *SMALL_POOL
    folder = tmp_path_factory.mktemp("poisoned")
    with live_hybrid(folder, copier, *flags, POISON="1", **OVERBOOKED) as hybrid:
        yield Pair(pair.plain, hybrid)


def test_mixed_traffic(poisoned):
    poisoned.same(*greedy_requests(40))


@pytest.mark.parametrize("streaming", [True, False])
def test_each_turn_of_a_session_is_as_if_its_text_were_sent_whole(poisoned, reference, streaming):
    def converse(seed):
        server, text, last = poisoned.hybrid.server, [], None
        session = server.post("/open_session", capacity_of_str_len=9999, streaming=streaming).json()
        prompt = prompt_for("", seed)[:130] + "STOP" + prompt_for("", seed)[134:PERIOD]
        for tokens, sampling in TURNS:
            new = reference.encode(" so" if text else prompt)
            own = generate(new, tokens, **sampling).having(return_logprob=tokens > 0)
            got = ask(poisoned.hybrid, own.having(session_params={"id": session, "rid": last}))
            wanted = ask(poisoned.plain, own.having(input_ids=text + new))
            assert got.exact["tokens"] == wanted.exact["tokens"]
            assert got.logprobs == pytest.approx(wanted.logprobs, abs=LOGPROB_ROUNDING)
            assert got.info["cached_tokens"] >= len(text) - 1
            text, last = text + new + got.exact["tokens"], got.info["id"]
        server.post("/close_session", session_id=session)

    together(converse, range(3))
