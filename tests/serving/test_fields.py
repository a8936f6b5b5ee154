"""Request fields of our own, and those of SGLang's that need more than a target token a row."""

import asyncio
import random
import re
import threading
from types import SimpleNamespace

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from sglang.srt.sampling.custom_logit_processor import DeepseekOCRNoRepeatNGramLogitProcessor

from hspark_patches.integration import requests
from sglang_hspark.request_options import LONGEST_PREDICTION
from sglang_hspark.server import ServerError
from support.live import CHEAP_ROWS, live_tiny, together

pytestmark = pytest.mark.slow
TOKENS = 200
NOVEL = {"frequency_penalty": 1.5}  # so that the model has nothing of its own to copy


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = """--enable-custom-logit-processor --enable-return-hidden-states --enable-metrics
        --decode-log-interval 1"""
    with live_tiny(tmp_path_factory.mktemp("s"), tiny, *flags.split(), curve=CHEAP_ROWS) as server:
        yield server


@pytest.fixture
def ids(reference, prompts):
    return reference.encode(prompts[-1])


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=server.server.url + "/v1", api_key="none")


def steered(server, ids, sampling=None, **custom):
    return server.generate(ids, TOKENS, custom_params=custom, **sampling or {})


def test_a_request_may_turn_off_copying_or_all_speculation(server, reference, ids):
    options = [{}, {"hspark_copy": False}, {"hspark_speculation": False}]
    replies = together(lambda custom: steered(server, ids, **custom), options)
    replies += [steered(server, ids, **custom) for custom in options[::-1]]  # alone, in used rows
    for reply, custom in zip(replies, options + options[::-1], strict=True):
        assert reply["output_ids"] == reference.generate(tuple(ids), TOKENS)
        verified = reply["meta_info"]["hspark"]["verified"]
        assert (verified["copy"] > 0) == (not custom)
        assert (verified["dspark"] > 0) == ("hspark_speculation" not in custom)


def edited(tokens, seed=0):
    """Three in every sixty are inserted, dropped or changed."""
    rng, tokens = random.Random(seed), list(tokens)
    for first in reversed(range(0, len(tokens) - 59, 60)):
        for at in sorted(rng.sample(range(first, first + 60), 3), reverse=True):
            tokens[at : at + 1] = rng.choice([[], [200], [tokens[at], 200]])
    return tokens


def test_a_prediction_is_copied_from_and_changes_nothing(server):
    plain = steered(server, [40, 41], NOVEL)
    output, steps = plain["output_ids"], {}
    predictions = {"right": output, "edited": edited(output), "wrong": output[::-1]}
    for name, prediction in predictions.items():
        reply = steered(server, [40, 41], NOVEL, prediction=prediction)
        info = reply["meta_info"]
        assert reply["output_ids"] == output
        accepted, rejected = info["accepted_prediction_tokens"], info["rejected_prediction_tokens"]
        assert accepted + rejected == len(prediction)
        assert accepted / TOKENS == pytest.approx({"right": 1, "edited": 0.9}.get(name, 0), abs=0.1)
        steps[name] = info["spec_verify_ct"]
    assert steps["right"] < steps["edited"] < TOKENS / 10 < plain["meta_info"]["spec_verify_ct"] / 4
    # The row's next owner gets none of it.
    assert steered(server, [40, 41], NOVEL)["meta_info"]["spec_verify_ct"] > TOKENS / 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choices", [1, 2])
def test_the_openai_client_sends_a_prediction_and_reads_its_usage(client, stream, choices):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    request |= {"max_tokens": TOKENS, **NOVEL}
    text = client.chat.completions.create(**request).choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (text[:50], text[50:], "\n" * 9)]
    request |= {"prediction": {"type": "content", "content": parts}, "n": choices}
    if stream:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, reply = client.chat.completions.create(**request, **options)
        deltas = [chunk.choices[0] for chunk in chunks]
        assert "".join(own.delta.content or "" for own in deltas if own.index == 0) == text
    else:
        reply = client.chat.completions.create(**request)
        assert [choice.message.content for choice in reply.choices] == [text] * choices
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == TOKENS * choices
    assert details.rejected_prediction_tokens == 9 * choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_prediction_past_the_limit_gets_a_400(client, stream):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    longest = {"type": "content", "content": "x" * LONGEST_PREDICTION}
    assert client.chat.completions.create(**request, prediction=longest).usage.completion_tokens
    longest["content"] += "x"
    with pytest.raises(openai.BadRequestError, match=f"prediction.*{LONGEST_PREDICTION}"):
        client.chat.completions.create(**request, prediction=longest, stream=stream)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"custom_params": {"prediction": 7}}, "prediction"),
        ({"custom_params": {"prediction": [1, 999]}}, "prediction"),
        ({"custom_params": {"prediction": {"type": "image", "content": ""}}}, "prediction"),
        ({"custom_params": {"hspark_copy": "no"}}, "hspark_copy"),
        ({"custom_params": [1]}, "custom_params"),
        ({"beam_width": 2}, "beam_width"),
        ({"request": {"return_hidden_states": True}}, "return_hidden_states"),
    ],
)
def test_a_bad_field_gets_a_400_that_names_it(server, options, field):
    with pytest.raises(ServerError, match=f"400.*{field}"):
        server.generate([40], 5, **options)
    assert len(server.generate([40], 5)["output_ids"]) == 5


def test_a_custom_processor_sees_every_token_so_far(server, reference, ids):
    processor, params = DeepseekOCRNoRepeatNGramLogitProcessor, {"ngram_size": 2, "window_size": 99}
    request = {"custom_logit_processor": processor.to_str(), "return_logprob": True}
    options = [{"request": request, "custom_params": params}, {}]
    with server.steps() as steps:
        processed, other = together(lambda own: server.generate(ids, 100, **own), options)
    assert other["output_ids"] == reference.generate(tuple(ids), 100)
    assert max(max(step["accept_lengths"]) for step in steps) > 8
    output, logprobs = processed["output_ids"], processed["meta_info"]["output_token_logprobs"]
    assert output != other["output_ids"]
    for at, logits in enumerate(reference.logits(ids, output)):
        req = SimpleNamespace(origin_input_ids=ids, output_ids=output[:at])
        [logits] = processor()(logits[None], [params | {"__req__": req}])
        assert output[at] == logits.argmax()
        assert logprobs[at][0] == pytest.approx(float(logits.log_softmax(-1).max()), abs=1e-4)


def test_a_sampling_mask_is_the_support_of_each_token(server, reference, ids):
    request = {"return_sampling_mask": True}
    options = [{"temperature": 2, "top_k": 5, "top_p": 0.8}, {"temperature": 0}]
    sampled, greedy = together(lambda own: server.generate(ids, 30, request, **own), options)
    assert greedy["meta_info"]["output_token_sampling_mask"] == [[t] for t in greedy["output_ids"]]
    output, info = sampled["output_ids"], sampled["meta_info"]
    for at, probs in enumerate((reference.logits(ids, output) / 2).softmax(-1)):
        ranked, tokens = probs.topk(5)
        kept = ranked.cumsum(0) - ranked <= 0.8
        assert sorted(info["output_token_sampling_mask"][at]) == sorted(tokens[kept].tolist())
        wanted = float(torch.log(probs[output[at]] / ranked[kept].sum()))
        assert info["output_token_sampling_logprobs"][at] == pytest.approx(wanted, abs=1e-4)


def scraped(server):
    text = server.server.http.get(server.server.url + "/metrics").text
    return {
        (sample.name, sample.labels.get("drafter") or sample.labels.get("kind")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_the_counts_agree_wherever_they_are_reported(server, reference, ids):
    output = reference.generate(tuple(ids), TOKENS)
    stop = reference.tokenizer.decode(output[140:150])  # inside a chain
    server.generate(ids, 5)
    server.server.http.post(server.server.url + "/flush_cache?timeout=30").raise_for_status()
    log = server.folder / "server.log"
    before, logged = scraped(server), len(log.read_text())
    with server.steps() as steps:
        reply = server.generate(ids, TOKENS, stop=stop, custom_params={"hspark_labels": True})
        server.server.http.post(server.server.url + "/flush_cache?timeout=30").raise_for_status()
    info, after, lines = reply["meta_info"], scraped(server), log.read_text()[logged:]
    counts, tokens, steps = (
        info["hspark"],
        len(reply["output_ids"]),
        steps[: info["spec_verify_ct"]],
    )

    verified = sum(step["rows"][0] - 1 for step in steps)
    assert 1 + sum(step["accept_lengths"][0] for step in steps) > tokens
    assert sum(counts["verified"].values()) == info["spec_num_proposed_drafts"] == verified
    assert sum(counts["chains"].values()) == len(steps)
    assert info["spec_accept_rate"] == (tokens - info["hspark_sources"]["target"]) / verified
    assert 0 < counts["price"] < 1 < counts["budget"]
    assert sum(info["hspark_sources"].values()) == len(info["hspark_labels"]) == tokens
    for drafter in ("dspark", "copy"):
        stages = [counts[stage][drafter] for stage in ("drafted", "verified", "accepted")]
        assert stages[0] >= stages[1] >= stages[2] == info["hspark_labels"].count(drafter[0]) > 0
        found = re.findall(rf"{drafter} drafted/verified/accepted: (\d+)/(\d+)/(\d+)", lines)
        assert [sum(map(int, column)) for column in zip(*found, strict=True)] == stages
    for name in ("drafted_tokens", "verified_tokens", "accepted_tokens", "chains"):
        for kind, count in counts[name.removesuffix("_tokens")].items():
            key = f"sglang:hspark_{name}_total", kind
            assert after[key] - before[key] == count
    assert after["sglang:hspark_budget", None] >= steps[-1]["rows"][0]
    rates = re.findall(r"accept len: ([\d.]+), accept rate: ([\d.]+)", lines)
    assert sum(float(length) for length, _ in rates) == tokens - 1
    for (_, rate), step in zip(rates[:-1], steps, strict=False):
        wanted = (step["accept_lengths"][0] - 1) / max(step["rows"][0] - 1, 1)
        assert float(rate) == pytest.approx(wanted, abs=0.006)


def test_prompts_that_share_a_prediction_have_it_tokenised_once_off_the_event_loop(monkeypatch):
    threads = []

    def encode(text, add_special_tokens):
        threads.append(threading.current_thread())
        return list(text.encode())

    async def generate_request(manager, obj):
        yield obj.sampling_params

    async def reply(obj):
        return await anext(requests._generate(generate_request, manager, obj))

    manager = SimpleNamespace(
        server_args=None,
        tokenizer=SimpleNamespace(encode=encode),
        model_config=SimpleNamespace(vocab_size=256),
    )
    given = [{"custom_params": {"prediction": text}} for text in ["ab", "c"] * 64]
    monkeypatch.setattr(requests, "asks_for_hybrid", lambda server_args: True)
    got = asyncio.run(reply(SimpleNamespace(sampling_params=given)))
    assert [own["custom_params"]["prediction"] for own in got] == [[97, 98], [99]] * 64
    assert len(threads) == 2
    assert threading.current_thread() not in threads
