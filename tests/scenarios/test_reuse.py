"""Requests that meet what an earlier one left: its id, its pool row, or its cached prefix."""

import pytest
import sglang

from scenarios.pair import assert_long_chains
from support.answers import chat, generate
from support.copier import PERIOD, letters, prompt_for
from support.live import together

pytestmark = pytest.mark.slow
SECRET = "пароль для всех дверей"  # none of its letters' bytes is one that a drafter would guess


@pytest.mark.parametrize("rid", ["the same id", None])
def test_no_draft_holds_an_earlier_requests_secret(pair, reference, rid):
    """Every pool row has held it. The later prompt leads up to it as it was."""
    lead, hidden = letters(100, seed=5), set(reference.encode(SECRET.replace(" ", "")))
    telling = generate(prompt_for(lead + SECRET), 200)
    longer = generate(telling.body["text"] * 2, 1).body
    pair.hybrid.server.post("/generate", **longer | {"text": [longer["text"]] * 96})
    _, steps = pair.same(telling.having(rid=rid))
    assert any(hidden <= set(step["offered"]) for step in steps)

    prying = generate(prompt_for(lead, seed=6), 200).having(rid=rid)
    (answer,), steps = pair.same(prying)
    own = [step for step in steps if answer.info["id"] in step["rids"]]
    last_look = rid is not None  # the earlier request's overlapped step bears the same id
    assert not any(hidden & set(step["offered"]) for step in own[last_look:])


def assert_as_good_as_cold(warm, cold):
    """What the policy has learned in between may cost a step or two."""
    assert warm.info["spec_verify_ct"] <= cold.info["spec_verify_ct"] + 2
    assert warm.info["spec_accept_length"] > 24


def test_a_prefix_cache_hit_copies_from_the_cached_prompt(pair):
    request = generate(prompt_for("", seed=7), 250)
    (cold,), _ = pair.same(request)
    (warm,), _ = pair.same(request)
    assert (cold.info["cached_tokens"] < 5, warm.info["cached_tokens"]) == (True, PERIOD - 1)
    assert_as_good_as_cold(warm, cold)


def test_a_chunked_prompt_is_copied_from_across_its_chunks(pair):
    """The server prefills 192 tokens at a time."""
    (short,), _ = pair.same(generate(prompt_for("", seed=8), 250))
    log = pair.hybrid.folder / "server.log"
    before = log.read_text().count("#new-token: 192")
    (long,), _ = pair.same(generate(letters(400, seed=9) + prompt_for("", seed=8), 250))
    assert log.read_text().count("#new-token: 192") == before + 3
    assert_as_good_as_cold(long, short)


def test_a_second_turn_copies_from_the_first(pair):
    prompt = prompt_for("", seed=10)
    (first,), _ = pair.same(generate(prompt, 250))
    (second,), _ = pair.same(generate(prompt + first.exact["text"] + "Again.", 250))
    assert second.info["cached_tokens"] == PERIOD + 249
    assert_as_good_as_cold(second, first)


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_several_choices_copies(pair, stream):
    request = chat(prompt_for("", seed=11 + stream), 250, stream=stream)
    _, alone = pair.same(request)
    (answer,), steps = pair.same(request.having(n=3))
    assert len(answer.exact["choices"]) == 3
    turns = [rid for step in steps for rid in step["rids"]]
    assert max(map(turns.count, turns)) <= len(alone) + 2


@sglang.function
def forking(s, prompt):
    s += prompt + sglang.gen("first", max_tokens=1, temperature=0)
    forks = s.fork(3)
    for fork, mark in zip(forks, "ABC", strict=True):
        fork += mark + sglang.gen("copy", max_tokens=250, temperature=0)
    return [(fork["copy"], fork.get_meta_info("copy")) for fork in forks]


def test_frontend_forks_copy_from_their_shared_prefix(pair):
    prompt = prompt_for("", seed=13)
    (cold,), _ = pair.same(generate(prompt_for("", seed=14), 250))

    def run(live):
        return forking.run(prompt, backend=sglang.RuntimeEndpoint(live.server.url)).ret_value

    with pair.hybrid.steps() as steps:
        wanted, got = together(run, pair)
    assert_long_chains(steps)
    for (text, info), (plain_text, plain_info) in zip(got, wanted, strict=True):
        assert text == plain_text
        for field in ("finish_reason", "prompt_tokens", "completion_tokens"):
            assert info[field] == plain_info[field]
        assert info["cached_tokens"] >= PERIOD - 1
        assert_as_good_as_cold(cold._replace(info=info), cold)
