"""Copies that run up to the end of the context window."""

import json
import shutil

import pytest

from scenarios.pair import spans
from support.answers import generate
from support.copier import letters
from support.tiny import CONTEXT

pytestmark = pytest.mark.slow


def assert_copies_to_the_end(pair):
    """Side by side, so that a write past a request's row would land in one that is in use."""
    prompts = [letters(CONTEXT - room, seed=room) for room in (300, 301, 420)]
    requests = [generate(prompt, CONTEXT - len(prompt)) for prompt in prompts]
    answers, steps = pair.same(*requests, generate(prompts[0], None), generate(letters(1017), 7))
    for answer in answers:
        usage = answer.exact["usage"]
        assert usage["prompt"] + usage["completion"] == CONTEXT - 2  # where SGLang ends a request
    for answer in answers[:-1]:
        first, _ = next(
            own
            for own in spans(steps, answer.info["id"])
            if own[1] >= len(answer.exact["tokens"]) - 1
        )
        assert first < len(answer.exact["tokens"]) - 8


def test_a_copy_up_to_the_last_position(pair):
    assert_copies_to_the_end(pair)


def test_a_drafter_with_a_shorter_window(launch, copier, tmp_path):
    config = shutil.copytree(copier, tmp_path / "short") / "drafter" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 300}))
    pair = launch(model=tmp_path / "short")
    pair.same(generate(letters(256) + "~" * 30, 300))  # across the end of the drafter's
    assert_copies_to_the_end(pair)
