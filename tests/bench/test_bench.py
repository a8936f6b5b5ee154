"""`hspark bench` on mock servers."""

import json
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from matplotlib import rc_context

from sglang_hspark.bench import report
from sglang_hspark.bench.results import Cell, Results, Run
from sglang_hspark.cli import bench as command
from sglang_hspark.cli.main import main
from sglang_hspark.server import serve

serve_mock = partial(serve, launcher=[Path(__file__).with_name("mock_server.py")])
ASKS = [{"prompt": "a" * length, "max_tokens": 8} for length in (10, 20, 30)]
BRIEF = "--requests", "asks.jsonl", "--concurrency", 1, "--repeats", 2


class Outcome:
    def __init__(self, status, shown):
        self.status, self.shown = status, shown

    @property
    def results(self):
        return json.loads(Path("out/results.json").read_text())

    def cells(self, *fields):
        return [tuple(cell[field] for field in fields) for cell in self.results["cells"]]

    def log(self, column):
        (path,) = Path("out").glob(f"*-{column}.log")
        return list(map(json.loads, path.read_text().splitlines()))

    def runs(self, column):
        """What a server was sent between flushes, after the warm-up."""
        runs = [[]]
        for entry in self.log(column)[1:]:
            runs.append([]) if "flush" in entry else runs[-1].append(entry)
        return runs[1:-1]


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys, tiny):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "serve", serve_mock)
    Path("asks.jsonl").write_text("\n".join(map(json.dumps, ASKS)))

    def run(*args, model=("--model-path", tiny / "target")):
        status = None
        try:
            main(["bench", *map(str, ["-o", "out", *model, *args])])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, capsys.readouterr().out)

    return run


def test_the_default_columns_on_the_samples(bench):
    outcome = bench("--max-tokens", 8, "--repeats", 1)
    assert outcome.status is None
    assert outcome.cells("workload", "concurrency", "column", "accept_length", "outputs") == [
        (workload, concurrency, column, 1 if column == "plain" else 4, "same")
        for workload in ("editing", "chat")
        for concurrency in (1, 8)
        for column in ("plain", "dspark", "paper", "hspark")
    ]
    assert "- Skipped ngram: ValueError: no trees here" in outcome.shown
    assert outcome.shown == Path("out/results.md").read_text()
    assert Path("out/speed.png").read_bytes().startswith(b"\x89PNG")
    assert not any(psutil.pid_exists(outcome.log(name)[0]["pid"]) for name in ("plain", "hspark"))


def test_another_drafter_is_compared_with_its_own_algorithm(bench):
    sizes = "--speculative-num-steps 3 --speculative-num-draft-tokens 4"
    outcome = bench(*BRIEF, *sizes.split(), "--resolves-to", "EAGLE")
    assert outcome.cells("column") == [("plain",), ("stock",), ("paper",), ("hspark",)]
    stock, ours = (" ".join(outcome.log(name)[0]["flags"]) for name in ("stock", "hspark"))
    assert sizes in stock
    assert sizes in ours
    assert "--speculative-algorithm HYBRID_SPARK_PEER" in stock


def test_every_column_gets_the_same_runs_from_an_empty_cache(bench):
    options = "--concurrency 1 4 --num-requests 2 7 --repeats 2 --columns plain hspark"
    outcome = bench("--requests", "asks.jsonl", *options.split())

    def sent(column):
        return [sorted(json.dumps(one["request"]) for one in run) for run in outcome.runs(column)]

    assert sent("plain") == sent("hspark")
    assert [len(set(run)) for run in sent("plain")] == [2, 7, 2, 7]  # twins differ by their salt
    assert [max(one["running"] for one in run) for run in outcome.runs("plain")] == [1, 4, 1, 4]
    assert [[run["output_tokens"] for run in runs] for (runs,) in outcome.cells("runs")] == [
        *[[16, 16]] * 2,
        *[[56, 56]] * 2,
    ]
    assert "asks is repeated to fill a run, as it has 3" in outcome.shown


def test_side_by_side_the_servers_alternate_by_request_alone_and_by_run_in_a_batch(bench):
    options = "--concurrency 1 3 --repeats 1 --side-by-side --columns plain ngram hspark"
    outcome = bench("--requests", "asks.jsonl", *options.split())
    names = "plain", "hspark"
    sent = [(one["at"], name[0]) for name in names for run in outcome.runs(name) for one in run]
    assert "".join(name for _, name in sorted(sent)) == "phphph" + "ppphhh"
    assert outcome.cells("outputs") == [("same",)] * 4
    assert "measured side by side" in outcome.shown
    assert "--sleep-on-idle" in outcome.log("plain")[0]["flags"]
    assert not any(psutil.pid_exists(outcome.log(name)[0]["pid"]) for name in names)


def test_each_server_has_a_cost_cache_of_its_own_unless_one_is_named(bench, monkeypatch):
    def caches():
        outcome = bench(*BRIEF, "--columns", "paper", "hspark")
        return {outcome.log(name)[0]["cache"] for name in ("paper", "hspark")}

    monkeypatch.delenv("HSPARK_CACHE_DIR", raising=False)
    assert len(caches() - {None}) == 2
    monkeypatch.setenv("HSPARK_CACHE_DIR", "mine")
    assert caches() == {"mine"}


def test_a_requests_limit_stop_and_prediction_are_sent(bench):
    asks = [{"prompt": "a", "stop": "z", "prediction": "b"}, {"prompt": "a", "max_tokens": 3}]
    Path("asks.jsonl").write_text(json.dumps(asks))
    outcome = bench(*BRIEF, "--columns", "plain", "--max-tokens", 5, "--temperature", 0.5)
    assert [one["request"]["sampling_params"] for one in outcome.runs("plain")[0]] == [
        {
            "temperature": 0.5,
            "max_new_tokens": 5,
            "stop": "z",
            "custom_params": {"prediction": "b"},
        },
        {"temperature": 0.5, "max_new_tokens": 3, "stop": None},
    ]
    assert outcome.cells("outputs") == [("not compared",)]


def test_a_shared_flag_goes_to_the_servers_that_can_use_it(bench):
    shared = "--tp 2 --speculative-draft-model-path d --speculative-hspark-max-chain=9"
    own = "short=hspark --speculative-hspark-max-chain 31"
    outcome = bench(*BRIEF, "--columns", "plain", "dspark", own, *shared.split())
    tails = {
        name: " ".join(outcome.log(name)[0]["flags"][:-4]).partition("--max-running-requests 48 ")[
            2
        ]
        for name in ("plain", "dspark", "short")
    }
    assert tails == {
        "plain": "--tp 2",
        "dspark": "--tp 2 --speculative-draft-model-path d --speculative-algorithm DSPARK",
        "short": f"{shared} --speculative-algorithm HYBRID_SPARK --speculative-hspark-max-chain 31",
    }


@pytest.mark.parametrize(
    ("dtype", "swerve", "outputs"),
    [("bfloat16", 1, "near ties"), ("bfloat16", 30, "differ"), ("float32", 1, "differ")],
)
def test_a_near_tie_is_told_from_a_fault(bench, dtype, swerve, outputs):
    columns = "plain", f"ours=hspark --swerve {swerve} --incremental"
    outcome = bench(*BRIEF, "--columns", *columns, "--dtype", dtype)
    assert outcome.cells("outputs") == [("same",), (outputs,)]
    assert outcome.results["cells"][1]["runs"][0]["differences"][1] == {
        "request": "asks.jsonl, line 2",
        "position": 5,
        "expected": 25,
        "got": 25 + swerve,
        "logprob_gap": pytest.approx(swerve / 10),
        "near_tie": outputs == "near ties",
    }
    probe = next(entry["probe"] for entry in outcome.log("ours") if "probe" in entry)
    assert probe[10:] == [10, 11, 12, 13, 14]
    assert f"{outputs}: 6 of 6, gap up to {swerve / 10:g}" in outcome.shown
    assert ("ours differ by more than a near tie" in str(outcome.status)) == (outputs == "differ")


def test_an_answer_past_its_limit_is_a_fault(bench):
    outcome = bench(*BRIEF, "--columns", "plain", "ours=hspark --fault overrun")
    assert "ours differs on asks.jsonl, line 1, at output token 8: one answer ends" in outcome.shown
    assert outcome.status


def test_ids_past_a_stop_string_are_no_fault(bench):
    Path("asks.jsonl").write_text(json.dumps(ASKS[0] | {"stop": "z"}))
    outcome = bench(*BRIEF, "--columns", "plain", "dspark --fault overrun")
    assert outcome.cells("outputs") == [("same",), ("same",)]


@pytest.mark.parametrize(("fault", "cause"), [("error", "out of memory"), ("die", "stream ended")])
def test_a_column_that_breaks_keeps_its_runs_and_the_next_goes_on(bench, fault, cause):
    outcome = bench(*BRIEF, "--columns", f"broken=dspark --fault {fault}", "hspark")
    assert [(name, len(runs)) for name, runs in outcome.cells("column", "runs")] == [
        ("broken", 1),
        ("hspark", 2),
    ]
    assert outcome.results["failed"]["broken"].startswith("asks.jsonl, line 1: ")
    assert cause in outcome.shown
    assert "not every server could be timed" in outcome.status


def test_a_request_that_plain_decoding_refuses_ends_the_command(bench):
    Path("asks.jsonl").write_text(json.dumps(ASKS[0]) + "\n" + json.dumps({"prompt": "a" * 2000}))
    outcome = bench(*BRIEF)
    assert outcome.status.startswith("hspark: asks.jsonl, line 2: Bad Request")
    assert [path.name for path in Path("out").iterdir()] == ["1-plain.log"]


@pytest.mark.parametrize(("options", "plain_runs"), [([], 2), (["--side-by-side"], 1)])
def test_ctrl_c_stops_the_servers_and_keeps_the_finished_runs(bench, options, plain_runs):
    def interrupt():
        log = Path("out/2-stuck.log").resolve()
        while not (log.exists() and log.read_text().split('"flush"')[2:3] > [": true}\n"]):
            time.sleep(0.02)  # until a request has followed the second flush
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    outcome = bench(*BRIEF, *options, "--columns", "plain", "stuck=hspark --fault hang", "paper")
    assert outcome.status == 130
    assert not any(psutil.pid_exists(outcome.log(name)[0]["pid"]) for name in ("plain", "stuck"))
    assert [(name, len(runs)) for name, runs in outcome.cells("column", "runs")] == [
        ("plain", plain_runs),
        ("stuck", 1),
        *[("paper", 1)] * len(options),
    ]
    assert not outcome.results["complete"]
    assert "ended early" in outcome.shown
    assert Path("out/speed.png").exists()


def test_running_servers_are_timed_and_left_running(bench, tiny):
    with serve_mock(["--model-path", tiny / "target", "--key", "k"], Path("log")) as server:
        urls = "--base-url", f"mine={server.url}/v1/", server.url
        assert "401" in bench(*BRIEF, *urls, model=()).status
        outcome = bench(*BRIEF, *urls, "--api-key", "k", "--json", model=())
        assert server.is_ready()
    assert json.loads(outcome.shown) == outcome.results
    assert outcome.cells("column") == [("mine",), (server.url.removeprefix("http://"),)]
    assert outcome.results["model"] == str(tiny / "target")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--requests", "missing.jsonl"], "cannot read missing.jsonl"),
        (["--columns", "eagle"], "BASE is plain, ngram"),
        (["--columns", "hspark --x 'open"], "No closing quotation"),
        (["--columns", "plain", "plain"], "two columns are named 'plain'"),
        (["--speculative-algorithm", "EAGLE"], "choose them with --columns"),
        (["--base-url", "somewhere:30000"], "not a server's address"),
        (["--base-url", "x", "--tp", "2"], "--tp is for servers that bench starts"),
        (["--num-requests", 1, 2, 3], "one for each concurrency"),
        (["-o", "asks.jsonl"], "cannot make the folder"),
    ],
)
def test_bad_options_are_refused_before_a_server_starts(bench, options, cause):
    assert cause in bench(*options).status
    assert not Path("out").exists()


def test_a_stray_word_is_not_taken_for_a_server_flag(bench):
    assert bench("asks.jsonl").status == 2


def results_of(name):
    runs = [Run(seconds, 600, 200, ttft, 2.5, []) for seconds, ttft in ((1, 30), (2, 10), (6, 80))]
    results = Results(
        model="m", hardware="h", temperature=0, workloads={name: 9}, servers={"plain": [], name: []}
    )
    for column, own in ((name, runs), ("plain", runs[2:])):
        results.keep(Cell.of(own, True, workload=name, concurrency=4, column=column, requests=8))
    return results


def test_the_table_has_medians_and_the_range_of_the_runs():
    lines = report.markdown(results_of("ours")).splitlines()
    assert [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "same" in line
    ] == [
        ["4", "8", "plain", "100", "", "1.00", "80.0", "2.50", "3.00", "same"],
        ["4", "8", "ours", "300", "100 to 600", "3.00", "30.0", "2.50", "3.00", "same"],
    ]


def test_a_name_stays_text_in_the_table_and_the_picture(tmp_path):
    name = r"_[bold]:smile: $\oops$"
    assert report.markdown(results_of(name)).count(name) == 2
    with rc_context({"svg.fonttype": "none"}):
        report.plot(results_of(name), tmp_path / "speed.svg")
    assert (tmp_path / "speed.svg").read_text().count(f">{name}<") == 2


def test_appended_columns_are_compared_with_those_of_earlier_runs(bench):
    assert bench(*BRIEF, "--append", "--columns", "plain").status is None
    outcome = bench(*BRIEF, "--append", "--columns", "ours=hspark --swerve 30")
    assert outcome.cells("column", "outputs") == [("plain", "same"), ("ours", "differ")]
    assert "differ by more than a near tie" in outcome.status
    outcome = bench(*BRIEF, "--append", "--columns", "ours=hspark")
    assert outcome.cells("column", "outputs") == [("plain", "same"), ("ours", "same")]
    assert "other requests" in bench(*BRIEF, "--append", "--max-tokens", 3).status
