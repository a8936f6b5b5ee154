"""A KV pool that is too small for its requests."""

import re
from statistics import mean

import pytest

from scenarios.pair import FLAGS, LONG, Pair, ask_all, assert_long_chains, live_hybrid, spans
from scenarios.pool import OVERBOOKED, SMALL_POOL, assert_every_slot_is_back, cut_off
from support.answers import ask, assert_same, generate
from support.copier import BLANK, letters, prompt_for
from support.live import live_tiny, together

pytestmark = pytest.mark.slow
TIME_TO_ACT = "__import__('time').sleep(0.05)"  # for clients, in each step
POOL_FLAGS = *SMALL_POOL, "--decode-log-interval", 1


@pytest.fixture(scope="module")
def tight(pair, copier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tight")
    with live_hybrid(folder, copier, *POOL_FLAGS) as server:
        yield Pair(pair.plain, server)


def edit(seed, tokens=600, **options):
    return generate(prompt_for("a~c 123 and " * 3, seed), tokens, **options)


def test_retracted_requests_resume_and_copy_on(launch):
    pair, options = (
        launch(*SMALL_POOL, **OVERBOOKED),
        [{}, {"presence_penalty": 1.0}, {"regex": "[ -y]*"}],
    )
    requests = [edit(seed, **options[seed % 3]).having(return_logprob=True) for seed in range(8)]
    (pair.hybrid.folder / "plant").write_text(TIME_TO_ACT)
    answers, steps = pair.same(*requests)
    resumed = [answer for answer in answers if answer.info["num_retractions"]]
    assert resumed
    assert max(b - a for own in resumed for a, b in spans(steps, own.info["id"])[-3:]) >= LONG
    for answer in answers:
        assert sum(answer.info["hspark_sources"].values()) == len(answer.exact["tokens"])

    # With nothing to copy, the logprobs show a penalty that any one token missed.
    options = {"frequency_penalty": 0.05, "presence_penalty": 0.5, "repetition_penalty": 1.1}
    chats = [
        generate(letters(200, seed) + BLANK * 256, 200, min_new_tokens=5, **options)
        for seed in range(8)
    ]
    (pair.hybrid.folder / "plant").unlink()
    chats = [own.having(return_logprob=True) for own in chats]
    wanted, answers = together(lambda live: ask_all(live, chats), pair)
    for got, own in zip(answers, wanted, strict=True):
        assert_same(got, own)
    assert any(answer.info["num_retractions"] for answer in answers)
    assert_every_slot_is_back(pair.hybrid)


@pytest.mark.parametrize("abort", [True, False])
def test_requests_that_are_cut_off_leave_the_rest_alone(tight, abort):
    def send(seed):
        if seed % 2:
            return cut_off(tight.hybrid, edit(seed, 760), 60, abort)
        return ask(tight.hybrid, edit(seed, 760))

    (tight.hybrid.folder / "plant").write_text(TIME_TO_ACT)
    with tight.hybrid.steps() as steps:
        answers = together(send, range(8))
    (tight.hybrid.folder / "plant").unlink()
    assert_long_chains(steps)
    wanted = together(lambda seed: ask(tight.plain, edit(seed, 760)), range(8))
    for got, own in zip(answers[::2], wanted[::2], strict=True):
        assert_same(got, own)
    for got, own in zip(answers[1::2], wanted[1::2], strict=True):
        assert got.exact["tokens"] == own.exact["tokens"][: len(got.exact["tokens"])]
    ends = [spans(steps, got.info["id"])[-1] for got in answers[1::2]]
    assert any(last < 760 and last - first >= LONG for first, last in ends)
    assert_every_slot_is_back(tight.hybrid)


def mean_running(live):
    """Over the steps at which chats were waiting for room."""
    prompts = [letters(20 + seed, seed) + BLANK * 50 for seed in range(100)]
    body = generate(prompts[0], 100, temperature=1, ignore_eos=True).body | {"text": prompts}
    log = live.folder / "server.log"
    start = len(log.read_text())
    live.server.post("/generate", **body)
    steps = re.findall(r"Decode.*#running-req: (\d+).*#queue-req: [1-9]", log.read_text()[start:])
    assert len(steps) > 20
    return mean(map(int, steps))


def test_as_many_chats_run_as_under_dspark(tight, copier, tmp_path):
    with live_tiny(tmp_path, copier, *FLAGS, *POOL_FLAGS, algorithm="DSPARK") as stock:
        theirs = mean_running(stock)
    assert theirs < 40  # the pool is the bound, and not --max-running-requests
    assert mean_running(tight.hybrid) >= 0.95 * theirs
    tight.same(edit(0))  # chains are long again once there is room
