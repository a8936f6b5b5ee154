"""Whatever a request's fields hold, it gets plain decoding's answer or a 400, and the server keeps
serving."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scenarios.pair import LONG
from support.answers import Request, ask, assert_same, chat, generate
from support.fuzz import ENDPOINTS, HALF_A_PAIR, MESSAGES, PROMPT, send
from support.live import together
from support.tiny import VOCAB

pytestmark = pytest.mark.slow
PLAIN = generate(PROMPT, 40)
SCORED = PLAIN.having(return_logprob=True)
OLLAMA = Request("/api/generate", {"model": "default", "prompt": PROMPT})
GREEDY = {"model": "default", "temperature": 0}
OTHER_APIS = [
    Request("/v1/responses", GREEDY | {"input": PROMPT, "max_output_tokens": 100}),
    Request("/v1/messages", GREEDY | {"messages": MESSAGES, "max_tokens": 100}),
    OLLAMA.having(options={"temperature": 0, "num_predict": 100}),
]


def sampling(**fields):
    return generate(PROMPT, 40, **fields)


def vertex(**parameters):
    return Request("/vertex_generate", {"instances": [{"text": "a"}], "parameters": parameters})


@pytest.mark.parametrize(
    ("field", "bad"),
    [
        ("text", generate("", 5)),
        ("surrogate", generate(HALF_A_PAIR, 5)),
        ("text", PLAIN.having(text=[PROMPT, ""])),
        ("input_ids", generate([[40], []], 5)),
        ("input_embeds", Request("/generate", {"input_embeds": []})),
        ("top_logprobs_num", SCORED.having(top_logprobs_num=50_000)),
        ("top_logprobs_num", SCORED.having(top_logprobs_num=[2])),
        ("top_logprobs_num", SCORED.having(text=["a", "b"], top_logprobs_num=[2])),
        ("top_logprobs", chat(PROMPT, 5, logprobs=True, top_logprobs=VOCAB + 1, stream=True)),
        ("logprob_start_len", SCORED.having(logprob_start_len=-2)),
        ("stop_token_ids", sampling(min_new_tokens=3, stop_token_ids=[60_000])),
        ("stop_token_ids", sampling(min_new_tokens=3, stop_token_ids=[-1])),
        ("stop_regex", sampling(stop_regex="(")),
        ("top_k", sampling(temperature=1, top_k=2**31)),
        ("Invalid n", sampling(n=2**31 - 1)),
        ("Invalid n", sampling(n=0).having(text=["a", "b"])),
        ("Invalid n", sampling(n=2**14).having(text=["a"] * 17)),
        ("logit_bias", chat(PROMPT, 5, logit_bias={"40": "nan"})),
        ("response_format", chat(PROMPT, 5, response_format="json")),
        ("Invalid id", PLAIN.having(session_params={"id": [1]})),
        ("positional_embed_overrides", PLAIN.having(positional_embed_overrides={})),
        ("token_indices_to_pool", PLAIN.having(token_indices_to_pool=[2**63])),
        ("is_normalized", vertex(sampling_params={"is_normalized": True})),
        ("json_schema", vertex(sampling_params={"json_schema": {"type": "object"}})),
        ("max_new_tokens", OLLAMA.having(options={"num_predict": 2.5}, stream=True)),
        ("top_k", OLLAMA.having(options={"num_predict": 5, "top_k": 2**31}, stream=False)),
        ("hspark_cpy.*hspark_copy", sampling(custom_params={"hspark_cpy": False})),
    ],
)
def test_a_bad_value_gets_a_400_that_names_its_field(pair, field, bad):
    reply = send(pair.hybrid, bad)
    assert reply.status_code == 400
    assert re.search(field, reply.text)
    assert len(ask(pair.hybrid, PLAIN).exact["tokens"]) == 40


def test_odd_values_that_plain_decoding_answers_get_its_answer_in_any_batch(pair):
    """Plain decoding is asked one at a time, as some of these would end it beside another."""
    requests = [
        sampling(stop_token_ids=[60_000, -1]),
        sampling(min_new_tokens=40),
        PLAIN.having(top_logprobs_num=50_000, logprob_start_len=-2),
        SCORED.having(top_logprobs_num=-1),
        SCORED.having(top_logprobs_num=2, token_ids_logprob=[VOCAB - 1]),
        sampling(logit_bias={"70": 1e308}),
        sampling(temperature=1, top_p=1e-50),
        sampling(top_k=2**40, n=0),
    ]
    wanted = [ask(pair.plain, request) for request in requests]
    answers = together(lambda request: ask(pair.hybrid, request), requests)
    for got, own in zip(answers, wanted, strict=True):
        assert_same(got, own)


@pytest.mark.parametrize("bias", [1e308, -1e308])
def test_a_bias_that_overflows_still_forces_or_bans(pair, bias):
    request = sampling(temperature=1e-3, top_k=5, logit_bias={"70": bias}, ignore_eos=True)
    assert ask(pair.hybrid, request).exact["tokens"].count(70) == (40 if bias > 0 else 0)


@pytest.mark.parametrize("regex", ["()", "ab"])
def test_a_request_that_rules_out_every_token_is_aborted_alone(pair, regex):
    request = sampling(temperature=1, top_k=5, min_new_tokens=9, regex=regex)
    assert "Grammar accept_token failed" in send(pair.hybrid, request).text
    pair.same(PLAIN)


def steps_of(pair, request):
    with pair.hybrid.steps() as steps:
        assert send(pair.hybrid, request).status_code == 200
    return [accept_lengths for step in steps for accept_lengths in step["accept_lengths"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("base", OTHER_APIS, ids=lambda request: request.path)
def test_custom_params_steer_a_request_on_every_api(pair, base, stream):
    def having(**custom):
        return base.having(stream=stream, custom_params=custom)

    assert max(steps_of(pair, having())) >= LONG
    assert max(steps_of(pair, having(hspark_copy=False))) < LONG
    assert max(steps_of(pair, having(hspark_speculation=False))) == 1
    reply = send(pair.hybrid, having(hspark_speculate=False))
    assert reply.status_code == 400
    assert re.search("hspark_speculate.*hspark_speculation", reply.text)


@pytest.mark.parametrize("base", OTHER_APIS[:2], ids=lambda request: request.path)
def test_a_prediction_is_copied_from_on_every_api(pair, base):
    """After a short prompt the copier writes what it likes, so there is nothing else to copy."""
    short = base.having(input="Hi", messages=[{"role": "user", "content": "Hi"}])
    answer = ask(pair.plain, generate("Hi", 100)).exact["text"]
    unaided = steps_of(pair, short)
    predicted = steps_of(pair, short.having(custom_params={"prediction": answer}))
    assert max(predicted) >= LONG
    assert len(predicted) < len(unaided)


@pytest.fixture(scope="module")
def bystander(pair):
    return ask(pair.plain, SCORED.having(top_logprobs_num=2))


@pytest.mark.parametrize("endpoint", ENDPOINTS)
@settings(max_examples=12)
@given(data=st.data())
def test_fuzzed_requests_get_an_answer_or_a_400_and_harm_nobody(pair, bystander, endpoint, data):
    requests = data.draw(st.lists(ENDPOINTS[endpoint], min_size=5, max_size=5))
    jobs = [lambda: ask(pair.hybrid, SCORED.having(top_logprobs_num=2))]
    jobs += [lambda request=request: send(pair.hybrid, request) for request in requests]
    answer, *replies = together(lambda job: job(), jobs)
    assert_same(answer, bystander)
    for reply in replies:
        # Plain decoding too gives a 500 where a grammar and min_new_tokens leave no token.
        assert reply.status_code in (200, 400) or "Grammar accept_token failed" in reply.text
