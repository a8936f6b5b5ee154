"""`hspark replay` and `calibrate`, and what `record` checks before it starts a server."""

import gzip
import json
import random
import subprocess
import sys

import msgspec
import pytest

from hspark_kernels.model import TERMS
from sglang_hspark.cli.main import main
from sglang_hspark.errors import LaunchError
from sglang_hspark.options import Options
from sglang_hspark.policy.calibration import Calibration, Prior
from sglang_hspark.replay.files import read_traces
from support.traces import H100_FILE, MOE_FILE, edit, totals_of, trace_of

# The first file formats. Every later release must open them whole.
STORED_TRACE = {
    "version": 1,
    "id": "a",
    "tokenizer": "some/model",
    "prompt_ids": [5, 6],
    "output_ids": [7, 8],
    "draft_ids": [[0, 0], [8, 9]],
    "draft_confidence": [[0, 0], [0.5, 1.0]],
}
STORED_CALIBRATION = {
    "version": 1,
    "hspark": {"bias": -1.0, "log_run": 2.0, "runner_up_agrees": 0.5, "runner_up_parts": -1.5},
    "paper": {"bias": -2.0, "log_match": 1.5, "log_position": 0.25},
    "fitted_on": "9 tokens of a.txt",
}
EDITS = [edit(seed, lines=12) for seed in range(4)]


def lines_of(*objects):
    return "".join(msgspec.json.encode(own).decode() + "\n" for own in objects)


@pytest.fixture
def hspark(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds edits.jsonl, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edits.jsonl").write_text(lines_of(*EDITS))

    def run(command, *args):
        usual = ["--cost-curve", H100_FILE, "--tokenizer", "none"] * (command == "replay")
        main([command, *map(str, [*args, *usual])])
        return capsys.readouterr().out

    return run


def refusal(hspark, *args):
    with pytest.raises(SystemExit) as stop:
        hspark(*args)
    assert "\n" not in stop.value.code
    return stop.value.code


def test_one_cell_is_one_object(hspark):
    shown = json.loads(hspark("replay", "edits.jsonl", "--batch-size", 1, "--json"))
    totals = totals_of(EDITS)
    assert shown["tokens_per_second"] == totals.tokens_per_second
    assert shown["accept_length"] == totals.accept_length


def test_several_values_are_replayed_in_every_combination(hspark):
    options = "--policy paper hspark --max-chain 7 31 --without nothing grafts --batch-size 1"
    shown = json.loads(hspark("replay", "edits.jsonl", *options.split(), "--json"))
    assert [(cell["policy"], cell["max_chain"], cell["without"]) for cell in shown] == [
        *[("paper", chain, None) for chain in (7, 31)],
        *[("hspark", chain, idea) for chain in (7, 31) for idea in (None, "grafts")],
    ]
    assert len({cell["tokens_per_second"] for cell in shown}) == 6


def test_mixed_files_report_their_waits_apart_and_a_bound_shortens_them(hspark, tmp_path):
    (tmp_path / "chat.jsonl").write_text(lines_of(trace_of([1], list(range(10, 60)))))
    options = "chat.jsonl edits.jsonl --mix --batch-size 1 --max-step-ms inf 5.7 --json"
    free, bound = json.loads(hspark("replay", *options.split()))
    assert (free["traces"], free["max_step_ms"]) == (["chat.jsonl", "edits.jsonl"], "inf")
    assert free["p99_gap_ms"][0] < bound["p99_gap_ms"][1] < free["p99_gap_ms"][1]


def test_files_of_different_drafters_do_not_mix(hspark, tmp_path):
    (tmp_path / "other.jsonl").write_text(lines_of(trace_of([1], [2, 3], gamma=3)))
    assert "cannot mix other.jsonl" in refusal(
        hspark, "replay", "edits.jsonl", "other.jsonl", "--mix"
    )


@pytest.mark.parametrize("ms", ["0", "nan", "soon"])
def test_a_bound_must_be_a_time(hspark, ms, capsys):
    with pytest.raises(SystemExit):
        hspark("replay", "edits.jsonl", "--max-step-ms", ms)
    assert "--max-step-ms" in capsys.readouterr().err


def test_knowing_the_experts_matters_only_under_a_curve_that_has_them(hspark):
    options = "--without nothing experts --json --cost-curve"
    shown = json.loads(hspark("replay", "edits.jsonl", *options.split(), MOE_FILE))
    aware, blind, dense, same = (cell["tokens_per_second"] for cell in shown)
    assert aware != blind < dense == same


def test_a_files_name_stays_text_in_the_table_and_the_picture(hspark, tmp_path):
    name = r"[bold]:smile: $\oops$.jsonl"
    (tmp_path / "edits.jsonl").rename(name)
    options = "--policy dspark oracle --batch-size 1 2 --plot speed.svg"
    shown = hspark("replay", name, *options.split())
    assert name in shown
    assert [line.split()[:2] for line in shown.splitlines() if "oracle" in line] == [
        ["1", "oracle"],
        ["2", "oracle"],
    ]
    assert all(words in (tmp_path / "speed.svg").read_text() for words in (name, "oracle"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "zipped.jsonl"])
def test_a_file_opens_however_it_was_saved(tmp_path, name):
    text = "\ufeff\r\n" + lines_of(*EDITS).replace("\n", " \r\n\t\r\n").rstrip()
    (tmp_path / name).write_bytes(
        text.encode() if name == "a.jsonl" else gzip.compress(text.encode())
    )
    assert read_traces(tmp_path / name) == EDITS


def test_stored_files_open(tmp_path):
    cached = STORED_TRACE | {"cached_tokens": 1}
    (tmp_path / "a").write_text(lines_of(STORED_TRACE, cached))
    opened = msgspec.to_builtins(read_traces(tmp_path / "a"))
    assert opened == [STORED_TRACE | {"cached_tokens": 0}, cached]
    (tmp_path / "a").write_text(json.dumps(STORED_CALIBRATION), encoding="utf-8-sig")
    assert msgspec.to_builtins(Calibration.load(tmp_path / "a")) == STORED_CALIBRATION
    assert Prior.__struct_fields__ == TERMS


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ('{"prompt_ids": [1', "truncated"),
        ("[1, 2]", "Expected `object`"),
        ('{"messages": []}', "prompt_ids"),
        ({"version": 2}, "its version is 2"),
        ({"output_ids": []}, "output_ids"),
        ({"output_ids": [7, -1]}, "output_ids[1]"),
        ({"output_ids": [7]}, "2 draft_ids for 1 output_ids"),
        ({"draft_ids": [[0, 0], [8]]}, "not every block of draft_ids has 2"),
        ({"draft_confidence": [[0, 0], [0.5, 7]]}, "draft_confidence[1][1]"),
        ({"cached_tokens": 3}, "3 cached_tokens for 2 prompt_ids"),
        ({"cached_tokens": -1}, "$.cached_tokens"),
        ({"cached_tokens": 0.5}, "$.cached_tokens"),
        ({"draft_ids": [[], []], "draft_confidence": [[], []]}, "blocks have 0 tokens"),
        ({"draft_ids": [[1]] * 2, "draft_confidence": [[1]] * 2}, "first trace's is 2"),
        ({"tokenizer": "other"}, "first trace's is some/model"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(hspark, tmp_path, change, cause):
    bad = change if isinstance(change, str) else json.dumps(STORED_TRACE | change)
    (tmp_path / "bad.jsonl").write_text(f"{json.dumps(STORED_TRACE)}\n\n{bad}")
    message = refusal(hspark, "replay", "bad.jsonl")
    assert message.startswith("hspark: bad.jsonl, line 3: ")
    assert cause in message


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("replay missing.jsonl", "cannot read missing.jsonl"),
        ("replay empty.jsonl", "empty.jsonl is empty"),
        ("replay cut.jsonl.gz", "cannot read cut.jsonl.gz"),
        ("replay short.jsonl", "no step to replay"),
        ("replay edits.jsonl --max-chain 3", "blocks of 7"),
        ("replay edits.jsonl --cost-curve empty.jsonl", "cannot use the cost curve"),
        ("replay edits.jsonl --calibration newer.json", "its version is 2"),
        ("replay edits.jsonl --plot speed.doc", "end its name in .png"),
        ("replay edits.jsonl --plot nowhere/speed.png", "folder that exists"),
        ("calibrate short.jsonl -o out.json", "too little text"),
        ("calibrate edits.jsonl -o edits.jsonl", "it is an input"),
        ("calibrate asks.jsonl -o out.json", "line 1: it is neither a trace nor"),
        ("record edits.jsonl -o out.jsonl", "line 1: a request needs either"),
        ("record asks.jsonl -o out.jsonl", "line 2: a message needs `role`"),
        ("record asks.jsonl -o nowhere/out.jsonl", "folder that exists"),
    ],
)
def test_bad_input_is_refused(hspark, tmp_path, command, cause):
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(lines_of(*EDITS).encode())[:-30])
    (tmp_path / "short.jsonl").write_text(lines_of(trace_of([1], [2])))
    (tmp_path / "newer.json").write_text('{"version": 2, "weights": []}')
    (tmp_path / "asks.jsonl").write_text(lines_of({"prompt": "Hi"}, {"messages": [{"a": 1}]}))
    assert cause in refusal(hspark, *command.split())
    assert not list(tmp_path.glob("out.*"))


def noisy_copy(seed, fidelity):
    """Every copied token is right with the chance `fidelity`, whatever its run."""
    rng, prompt = random.Random(seed), list(range(300))
    return trace_of(prompt, [t if rng.random() < fidelity else 1000 + t for t in prompt])


def test_a_fit_finds_the_true_chance_and_replay_uses_it(hspark, tmp_path):
    for name, fidelity in (("fit.jsonl", 0.8), ("other.jsonl", 0.97)):
        (tmp_path / name).write_text(lines_of(*(noisy_copy(seed, fidelity) for seed in range(16))))
    report = json.loads(
        hspark("calibrate", *["fit.jsonl", "--check", "other.jsonl", "-o", "c.json", "--json"])
    )
    prior = Calibration.load("c.json").hspark
    assert (prior.bias, prior.log_run) == pytest.approx((1.39, 0), abs=0.25)  # ln(0.8 / 0.2)
    other = report["checked"]["other.jsonl"]
    assert report["prior_error"] < 0.03 < 0.1 < other["prior_error"]
    assert other["calibration_error"] < other["prior_error"] / 2

    def error(*options):
        options += "--without", "learning", "--batch-size", 16, "--json"
        return json.loads(hspark("replay", "fit.jsonl", *options))["calibration_error"]

    assert error("--calibration", "c.json") != error()
    assert Options.parse({"calibration": "c.json"}).calibration.hspark == prior


def test_text_and_answered_requests_are_fitted_on(hspark, tmp_path, tiny):
    text = " ".join(random.Random(0).choices(["tide", "time", "timber", "tidy"], k=40)) + "\n"
    asked = {"messages": [{"role": "user", "content": text}], "reference": text.title()}
    (tmp_path / "asks.jsonl").write_text(lines_of(asked))
    fits = []
    for saved in (text * 2, "\ufeff" + text.replace("\n", "\r\n") * 2):
        (tmp_path / "notes.txt").write_bytes(saved.encode())
        shown = hspark(
            "calibrate", "notes.txt", "asks.jsonl", "-o", "c.json", "--tokenizer", tiny / "target"
        )
        fits.append(Calibration.load("c.json"))
    assert fits[0] == fits[1]
    assert fits[0].fitted_on == f"{3 * len(text)} tokens of notes.txt, asks.jsonl"
    assert "Calibration error" in shown


def test_the_policy_flag_sets_the_chain_and_the_drafts():
    ours, paper = Options.parse({}), Options.parse({"policy": "paper"})
    assert (ours.max_chain, ours.config.drafts_greedily) == (255, False)
    assert (paper.max_chain, paper.config.drafts_greedily) == (15, True)
    assert Options.parse({"policy": "paper", "max_chain": "31"}).max_chain == 31


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"policy": "oracle"}, "give one of hspark, paper"), ({"calibration": "no.json"}, "shipped")],
)
def test_a_bad_flag_stops_the_launch(given, cause):
    with pytest.raises(LaunchError, match=cause):
        Options.parse(given)


def test_help_imports_nothing_heavy():
    code = "from sglang_hspark.cli.main import main; main(['replay', '--help'])"
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True
    )
    assert "--cost-curve" in run.stdout
    assert not any(
        f" {heavy}\n" in run.stderr for heavy in ("torch", "numpy", "rich", "transformers")
    )
