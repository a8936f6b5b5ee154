"""Stops and length limits that fall inside a chain."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from scenarios.pair import assert_long_chains, spans
from support.answers import ask, assert_same, chat, generate
from support.copier import PERIOD, letters, prompt_for
from support.tiny import END

pytestmark = pytest.mark.slow
LEAD = letters(120, seed=1)  # by its end, chains are long
AT = len(LEAD)
HASH = 2  # the id of "#"
STOPS = {
    "<end>": {},
    "#": {"stop_token_ids": [HASH]},
    "STOP": {"stop": ["HALT", "STOP"]},
    "HALT": {"stop": ["HALT", "STOP"]},
    "QQZ": {"stop_regex": "Q{2}Z"},
}


@pytest.mark.parametrize("stream", [False, True])
def test_the_first_stop_in_a_chain_wins(pair, stream):
    requests = [
        generate(prompt_for(f"{LEAD}{first} and {second}"), 200, **STOPS[first] | STOPS[second])
        for first, second in permutations(STOPS, 2)
    ]
    answers = pair.same_across(AT, AT + 13, *(own.having(stream=stream) for own in requests))
    assert {own.exact["text"] for own in answers} == {LEAD, LEAD + "QQZ"}  # no regex is trimmed


def test_a_stop_regex_sees_what_it_sees_in_plain_decoding(pair):
    """SGLang searches a window at the end of the output, so anchors depend on where that is."""
    patterns = ["Q$", r"\bQ", "^.?Q", "Q(?=RSTUV)", "(?<=QRS)T", "Q.*V"]
    requests = [generate(prompt_for(f"{LEAD} QRSTUV"), 300, stop_regex=own) for own in patterns]
    pair.same_across(AT, AT + 8, *(own.having(stream=True) for own in requests))


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_past_a_stop_is_not_counted(pair, stream):
    request = chat(prompt_for(f"<think>{LEAD}STOP and on</think>So"), 200, stop="STOP")
    request = request.having(stream=stream, chat_template_kwargs={"enable_thinking": True})
    usage = pair.same_across(AT + 7, AT + 30, request)[0].exact["usage"]
    assert usage["reasoning_tokens"] == usage["completion_tokens"] == AT + 11


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_two_chains_is_trimmed_whole(pair, stream):
    """A blank ends a chain. SGLang sends an unstreamed reply on when it has 150 tokens."""
    lead = letters(147, seed=2)
    prompt = prompt_for(f"{lead}ST~OP")
    stop = ask(pair.plain, generate(prompt, 152)).exact["text"][-5:]
    request = generate(prompt, 200, stop=stop).having(stream=stream, rid=f"across {stream}")
    (answer,), steps = pair.same(request)
    assert 150 in dict(spans(steps, f"across {stream}")).values()
    assert answer.exact["text"] == lead


def test_a_stop_string_is_held_back_though_a_chain_ends_inside_its_character(pair):
    """Lookup copies from the first passage, which parts from the answer in mid-character. Plain
    decoding streams the stop's start here, so the reference is its unstreamed reply."""
    request = generate(f"{LEAD}终了" + prompt_for(f"{LEAD}终止"), 200, stop="终止")
    with pair.hybrid.steps() as steps:
        answer = ask(pair.hybrid, request.having(stream=True))
    assert_long_chains(steps)
    assert AT + 4 in dict(spans(steps, answer.info["id"])).values()
    assert_same(answer, ask(pair.plain, request))


def test_nothing_past_a_stop_is_left_in_the_prefix_cache(pair):
    prompt = prompt_for(f"{LEAD}STOP", seed=3)
    pair.same_across(AT, AT + 20, generate(prompt, 200, stop="STOP"))
    cached = [ask(live, generate(prompt * 2, 1)).info["cached_tokens"] for live in pair]
    assert cached == [PERIOD + AT + 3] * 2


def test_a_session_goes_on_from_the_stop(pair):
    name = "a session"
    for live in pair:
        live.server.post("/open_session", capacity_of_str_len=2000, session_id=name)
    first = generate(prompt_for(f"{LEAD}STOP"), 200, stop="STOP")
    (turn,) = pair.same_across(AT, AT + 20, first.having(session_params={"id": name}))
    session = {"id": name, "rid": turn.info["id"]}
    (answer,), _ = pair.same(generate("and on", 100).having(session_params=session))
    assert answer.exact["usage"]["prompt"] == PERIOD + AT + len("STOPand on")


@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_may_fall_anywhere(pair, stream):
    limits = [1, 2, 3, 77, 78, 200]
    requests = [generate(prompt_for(""), tokens).having(stream=stream) for tokens in limits]
    answers, _ = pair.same(*requests)
    assert [len(answer.exact["tokens"]) for answer in answers] == limits


def test_max_tokens_beside_a_stop(pair):
    requests = [generate(prompt_for(f"{LEAD}STOP"), AT + n, stop="STOP") for n in (3, 4, 5)]
    answers = pair.same_across(AT - 10, AT + 2, *requests)
    assert [answer.exact["finish"]["type"] for answer in answers] == ["length", "stop", "stop"]


@pytest.mark.parametrize(("mark", "token"), [("<end>", END), ("#", HASH)])
def test_min_tokens_bans_a_stop_up_to_the_very_token(pair, mark, token):
    prompt = prompt_for(f"{LEAD}{mark}{letters(40)}{mark}")
    options = [{"min_new_tokens": AT + n, "stop_token_ids": [token]} for n in (0, 1, 20)]
    answers = pair.same_across(AT - 10, AT, *(generate(prompt, 200, **own) for own in options))
    assert [answer.exact["tokens"].index(token) - AT for answer in answers] == [0, 41, 41]


def test_ignore_eos_copies_through_the_end_of_text(pair):
    request = generate(prompt_for(f"{LEAD}<end>"), 200, ignore_eos=True)
    assert pair.same_across(AT - 5, AT + 5, request)[0].exact["tokens"][AT] == END


@pytest.mark.parametrize("path", ["/api/generate", "/api/chat"])
def test_ollama_streams_the_last_chain(pair, path):
    prompt = prompt_for(f"{LEAD}<end>")
    body = {"prompt": prompt, "messages": [{"role": "user", "content": prompt}]}
    body |= {"model": "default", "stream": True, "options": {"temperature": 0, "num_predict": 200}}
    with pair.hybrid.steps() as steps:
        parts = [*map(json.loads, pair.hybrid.server.post(path, **body).iter_lines())]
    assert_long_chains(steps)
    assert (
        "".join(own["message"]["content"] if "message" in own else own["response"] for own in parts)
        == LEAD
    )
    assert [own["done"] for own in parts] == [False] * (len(parts) - 1) + [True]


def test_an_unstreamed_request_that_is_retracted_and_aborted_keeps_its_text(pair):
    server, plant = pair.hybrid.server, pair.hybrid.folder / "plant"
    request = generate(prompt_for("", seed=4), 760, ignore_eos=True).having(rid="retracted")
    plant.write_text("__import__('time').sleep(0.2)")
    with ThreadPoolExecutor() as pool, pair.hybrid.steps() as steps:
        answer = pool.submit(ask, pair.hybrid, request)
        while (pair.hybrid.folder / "steps.jsonl").read_text().count("\n") < 2:
            assert not answer.done(), answer.result()
            time.sleep(0.01)
        server.post("/pause_generation", mode="retract")
        plant.unlink()
        server.post("/abort_request", rid="retracted")
        server.post("/continue_generation")
        got = answer.result().exact
    # The abort may overtake the last step on its way to the client.
    written, tokens = spans(steps, "retracted")[-2][1], got["tokens"]
    assert got["finish"]["type"] == "abort"
    assert len(tokens) >= written // 50 * 50 > 0
    assert tokens == ask(pair.plain, request).exact["tokens"][: len(tokens)]


def test_a_request_for_no_tokens_gets_no_logprob_of_one(pair):
    request = generate(LEAD, 0).having(return_logprob=True, token_ids_logprob=[HASH])
    wanted, got = (ask(live, request) for live in pair)
    assert_same(got, wanted)
    assert got.info["output_token_logprobs"] == []
