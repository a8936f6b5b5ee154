"""What changes or reports the logits: penalties, sampling, logprobs and grammars."""

import json
import re
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from scenarios.pair import LONG, assert_long_chains, spans
from support.answers import ask, assert_same, chat, from_generate, generate
from support.copier import letters, prompt_for

pytestmark = pytest.mark.slow
# A digit is only just copied, so a penalty for its first use changes its second.
DIGITS = prompt_for(f"{letters(90, seed=1)} 23456789 23456789 23456789 {'x' * 40}")


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 0.8},
        {"frequency_penalty": -0.5},
        {"presence_penalty": 2.0},
        {"repetition_penalty": 1.3},
        {"logit_bias": {"40": 12.0, "20": -8.0}},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "logit_bias": {"40": 5.0}},
    ],
)
def test_each_token_is_penalised_for_all_before_it(pair, options):
    """The logprobs show a wrong count even where it changes no token."""
    requests = generate(DIGITS, 220, **options), generate(DIGITS, 220)
    (changed, unchanged), steps = pair.same(*(r.having(return_logprob=True) for r in requests))
    assert changed.exact["tokens"] != unchanged.exact["tokens"]
    assert max(b - a for a, b in spans(steps, changed.info["id"])) >= LONG


def continuations(reference, ids, tokens, sampling):
    """The chance of every continuation under Transformers' filters, applied in SGLang's way."""
    chances, found = {(): 1.0}, {}
    while chances:
        path, chance = chances.popitem()
        rest = ids[len(path) : tokens]  # a guess, which holds up to the next fork
        scores = reference.logits(ids, [*path, *rest])[len(path) :] / sampling["temperature"]
        filters = [
            TopKLogitsWarper(sampling.get("top_k", scores.shape[1])),
            TopPLogitsWarper(sampling.get("top_p", 1.0)),
            MinPLogitsWarper(sampling.get("min_p", 0.0)),
        ]
        rows = torch.stack([keep(None, scores) for keep in filters]).amin(0).softmax(-1)
        sure = int((rows[range(len(rest)), rest] == 1).cumprod(0).sum())
        path += tuple(rest[:sure])
        if len(path) == tokens:
            found[path] = chance
            continue
        for token in rows[sure].nonzero()[:, 0].tolist():
            own = found if len(path) + 1 == tokens else chances
            own[(*path, token)] = chance * float(rows[sure, token])
    return found


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.2, "top_k": 3, "top_p": 0.95},
        {"temperature": 0.9, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.25},
    ],
)
def test_whole_continuations_have_the_targets_distribution(pair, reference, sampling):
    """The forks are two digits, which lookup offers, and a blank, which only DSpark can guess."""
    tokens, draws = 70, 150
    ids = reference.encode(prompt_for(f"ab~{letters(45, seed=4)}0ghij0"))
    greedy = generate(ids, tokens)
    sampled = generate(ids, tokens, **sampling).body["sampling_params"]
    options = [sampled, sampled, sampled, sampled, sampled, greedy.body["sampling_params"]]
    options *= draws // 5
    with pair.hybrid.steps() as steps:
        body = {"input_ids": [ids] * len(options), "sampling_params": options}
        replies = pair.hybrid.server.post("/generate", **body).json()
    assert_long_chains(steps)
    wanted = ask(pair.plain, greedy)
    for reply in replies[5::6]:
        assert_same(from_generate(reply), wanted)
    del replies[5::6]

    seen = Counter(tuple(reply["output_ids"]) for reply in replies)
    chances = continuations(reference, ids, tokens, sampling)
    assert seen.keys() <= chances.keys()
    cells = [[0, 0.0]]  # the likeliest first, pooled so that each expects 8 draws or so
    for path in sorted(chances, key=chances.get, reverse=True):
        if cells[-1][1] >= 8 and draws - sum(cell[1] for cell in cells) >= 8:
            cells.append([0, 0.0])
        cells[-1][0] += seen[path]
        cells[-1][1] += draws * chances[path]
    assert len(cells) > 3
    # The server's draws depend on how requests met in batches, so the bar leaves room for chance.
    assert chisquare(*zip(*cells, strict=True), sum_check=False).pvalue > 1e-5


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_have_one_entry_a_token(pair, stream):
    asked = {"return_logprob": True, "stream": stream}
    (own, *_), _ = pair.same(
        generate(DIGITS, 200, stop="xxx").having(**asked),
        generate(DIGITS, 200).having(**asked, top_logprobs_num=1, token_ids_logprob=[7, 9]),
        generate(DIGITS, 150).having(**asked, top_logprobs_num=3),
        chat(DIGITS, 200, logprobs=True, top_logprobs=2, stop="xxx", stream=stream),
        generate(DIGITS, 200),
    )
    assert own.exact["scored"] == own.exact["tokens"]


def test_a_regex_rules_out_a_copy_that_breaks_it(pair):
    pattern = "[a-z]{100}[A-Z]{3}[a-z]{60}"
    (answer,) = pair.same_across(70, 100, generate(prompt_for(""), 250, regex=pattern))
    assert re.fullmatch(pattern, answer.exact["text"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_rules_out_a_copy_that_breaks_it(pair, stream):
    fields = {"note": {"type": "string"}, "kind": {"enum": ["cat", "dog"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    schema["additionalProperties"] = False
    prompt = prompt_for(json.dumps({"note": letters(100, seed=1), "kind": "cow"}))
    request = generate(prompt, 250, json_schema=json.dumps(schema)).having(stream=stream)
    assert json.loads(pair.same_across(90, 122, request)[0].exact["text"])["kind"] == "cat"


def test_a_grammar_ends_inside_a_chain(pair):
    prompt = prompt_for(f"{letters(120, seed=1)}<end>")
    (wanted,) = pair.same_across(100, 120, generate(prompt, 250, regex="[a-z]+"))
    # Plain decoding is a token late to see that the grammar has ended, and adds that token.
    request = generate(prompt, 250, regex="[a-z]+", ignore_eos=True)
    assert_same(ask(pair.hybrid, request), wanted)


def test_a_count_of_top_logprobs_below_zero_asks_for_none(pair):
    body = {"model": "default", "prompt": prompt_for(""), "temperature": 0, "max_tokens": 60}
    replies = (live.server.post("/v1/completions", **body, logprobs=-1).json() for live in pair)
    wanted, got = (reply["choices"][0]["logprobs"] for reply in replies)
    assert got.pop("token_logprobs") == pytest.approx(wanted.pop("token_logprobs"), abs=1e-3)
    assert got == wanted
