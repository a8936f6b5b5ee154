import difflib
import inspect
import json

import numpy as np
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from sglang_hspark.policy import respelling
from sglang_hspark.policy.config import PAPER
from sglang_hspark.policy.policy import Policy, Shape
from sglang_hspark.policy.respelling import TOKENS_PER_MS, Respeller
from support.traces import H100, replayed, totals_of, trace_of

FILE = inspect.getsource(difflib.IS_LINE_JUNK) + inspect.getsource(json.load)
LINES = FILE.splitlines(keepends=True)
ANSWERS = {
    "call": json.dumps({"name": "edit", "old": FILE, "new": ""}),
    "context": "".join(difflib.unified_diff(LINES, [*LINES, "pass\n"], n=99)),
    "removal": "".join(difflib.unified_diff(LINES, [])),
}


@pytest.fixture(scope="module")
def tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([FILE, *ANSWERS.values()], 1000, 1, show_progress=False)
    return Tokenizer.from_str(trained.to_str())


def answering(tokenizer, answer, prompt=FILE):
    return trace_of(tokenizer.encode(prompt).ids, tokenizer.encode(answer).ids, skill=0.5)


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_copy_runs_through_the_ends_of_lines(tokenizer, answer):
    traces = [answering(tokenizer, ANSWERS[answer])]
    plain, respelled = (totals_of(traces, tokenizer=given) for given in (None, tokenizer))
    assert respelled.tokens == plain.tokens
    assert respelled.accept_length > 2 * plain.accept_length


def test_a_request_that_quotes_a_cue_or_has_none_is_not_respelled(tokenizer):
    text = FILE + ANSWERS["call"][:60] + "@@ -1 +1 @@"
    trace = answering(tokenizer, text + FILE, prompt=text)
    spans = [step.plan.span for step in replayed([trace], tokenizer=tokenizer)]
    assert spans == [step.plan.span for step in replayed([trace])]


def test_the_paper_respells_nothing(tokenizer):
    shape = Shape(2, 4096, 1000, 7, 15, 64)
    assert Policy(shape, H100, torch.device("cpu"), PAPER, None, tokenizer)._respeller is None


def asking(tokenizer, text, rows=(0,), cue='":'):
    respeller = Respeller(tokenizer, 3, 1000)
    for row in rows:
        respeller.admit(row, np.array([-1, *tokenizer.encode(text).ids], np.int32))
        for _ in range(2):  # a spelling is made once
            respeller.notice(np.array([row]), np.array([tokenizer.encode(cue).ids]))
    return respeller


def test_work_arrives_by_the_curves_clock(tokenizer):
    respeller = asking(tokenizer, FILE, rows=[2, 0])
    step_ms = len(tokenizer.encode(FILE).ids) / TOKENS_PER_MS / 2.5
    arrivals = [respeller.advance(step_ms) for _ in range(9)]
    assert [(at, row) for at, due in enumerate(arrivals) for row, _ in due] == [(3, 2), (6, 0)]
    assert json.loads(tokenizer.decode(arrivals[3][0][1].tolist())) == FILE


@pytest.mark.parametrize("under_way", [False, True])
def test_a_rows_next_owner_never_gets_the_last_ones_text(tokenizer, under_way):
    respeller = asking(tokenizer, FILE)
    if under_way:
        assert respeller.advance(1000) == []
    respeller.admit(0, np.array([5, 6], np.int32))
    assert [respeller.advance(1000) for _ in range(3)] == [[]] * 3


def test_only_the_end_of_a_long_prompt_is_respelled(tokenizer, monkeypatch):
    monkeypatch.setattr(respelling, "SOURCE_TOKENS", 50)
    respeller = asking(tokenizer, FILE)
    respeller.advance(1000)
    [(_, ids)] = respeller.advance(1000)
    end = tokenizer.decode(tokenizer.encode(FILE).ids[-50:])
    assert json.loads(tokenizer.decode(ids.tolist())) == end


def test_respellings_that_overflow_their_room_spoil_nothing(tokenizer, monkeypatch):
    monkeypatch.setattr(respelling, "SOURCE_TOKENS", 20)
    monkeypatch.setattr("sglang_hspark.policy.policy.prediction_room", lambda context: 0)
    prompt = "\x01" * 30  # six characters each in JSON
    trace = answering(tokenizer, '{"a": @@ ' + FILE, prompt)
    policies = []

    def kept(*args, **options):
        policies.append(Policy(*args, **options))
        return policies[0]

    replayed([trace, trace], 2, kind=kept, tokenizer=tokenizer)
    history, text = policies[0].history, trace.prompt_ids + trace.output_ids
    assert history.start.tolist() == [-history.room] * 2
    assert history.tokens[:, : len(text)].tolist() == [text] * 2
