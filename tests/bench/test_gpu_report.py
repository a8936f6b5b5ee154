"""The parts of `make gpu-report` that could go wrong in silence. They need no GPU and no server."""

import io
import re
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.gpu_report import report, servers, stretch, timeline
from benchmarks.gpu_report.features import Reply, compare
from benchmarks.gpu_report.figures import Replayed, Served
from benchmarks.gpu_report.jobs import JOBS
from benchmarks.gpu_report.sizes import CPU, GPU, Cell
from benchmarks.gpu_report.stretch import Stretch, Task
from benchmarks.gpu_report.targets import OURS, STOCK, Row, targets
from benchmarks.gpu_report.timeline import Instant, Mark, Split, Timeline, ms_by_part
from benchmarks.gpu_report.traces import check
from benchmarks.gpu_report.workloads import SAMPLE, draw, files_of
from sglang_hspark.bench.workloads import Answer
from sglang_hspark.errors import InputError, ServerError
from sglang_hspark.replay.files import Trace
from tools import gpu_bundle, gpu_unpack


@given(st.binary(max_size=300))
def test_any_bytes_survive_packing(data):
    assert gpu_unpack.unpack_weights(gpu_unpack.pack_weights(data)) == data


def test_a_bundle_comes_in_parts_and_unpacks_to_what_went_in(tmp_path):
    normal = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    weights = normal.bfloat16().view(torch.int16).numpy().tobytes()
    with tarfile.open(fileobj=(site := io.BytesIO()), mode="w:xz") as tar:
        tar.add(__file__, "package.py")
    files = {"hub/a/model.safetensors": weights, "packed/site.tar.xz": site.getvalue()}
    archive = gpu_bundle.archive_of(iter(files.items()))
    assert len(archive) < 0.68 * len(weights) + 20_000

    gpu_bundle.write_parts(archive, tmp_path, 1000)  # an earlier bundle, which must not be joined
    gpu_bundle.write_parts(archive, tmp_path, 25_000)
    parts = [part.read_bytes() for part in sorted(tmp_path.iterdir())]
    assert max(map(len, parts)) == 25_000
    assert b"".join(parts) == archive

    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(tmp_path, filter="data")
    gpu_unpack.unpack(root := tmp_path / "sglang-hspark")
    assert (root / "hub/a/model.safetensors").read_bytes() == weights
    assert (root / "site/package.py").read_bytes() == Path(__file__).read_bytes()


def task(work, name, body="", seconds=1):
    """A job that notes its import and its turn in the file `order`."""
    program = f"""
import os, pathlib, sys, time
folder = pathlib.Path({str(work / name)!r})
def note(word):
    with open(folder.with_name("order"), "a") as file:
        print(word, folder.name, file=file)
(folder / "pid").write_text(str(os.getpid()))
note("imported")
(folder / ".waiting").touch()
while not (folder / ".go").exists():
    time.sleep(0.01)
note("began")
{body}
note("ended")
"""
    return Task(name, [sys.executable, "-c", program], seconds)


def run(work, tasks, seconds=60):
    (own := Stretch(work, seconds, True, lambda state: None)).run(tasks)
    return own.state.outcomes


def order(work):
    return (work / "order").read_text().splitlines()


def test_jobs_import_together_and_then_take_turns_whether_or_not_one_fails(tmp_path):
    bodies = {"a": "time.sleep(0.2)", "b": "sys.exit('out of memory')", "c": ""}
    tasks = [task(tmp_path, name, body, seconds=10) for name, body in bodies.items()]
    assert run(tmp_path, tasks) == {"a": None, "b": "out of memory", "c": None}
    assert sorted(order(tmp_path)[:3]) == ["imported a", "imported b", "imported c"]
    assert order(tmp_path)[3:] == ["began a", "ended a", "began b", "began c", "ended c"]


def test_a_job_that_has_left_the_card_goes_on_beside_the_next(tmp_path):
    replays = "(folder / '.done').touch()\nwhile not (folder / '../b/.go').exists(): pass"
    tasks = [task(tmp_path, "a", replays, seconds=10), task(tmp_path, "b", seconds=10)]
    assert run(tmp_path, tasks) == {"a": None, "b": None}


def test_the_next_stretch_runs_only_what_has_not_ended(tmp_path):
    tasks = [task(tmp_path, "a", seconds=10), task(tmp_path, "b", seconds=1000)]
    assert run(tmp_path, tasks) == {"a": None}
    assert run(tmp_path, tasks) == {"a": None, "b": None}
    assert [line for line in order(tmp_path) if "began" in line] == ["began a", "began b"]


def test_a_job_that_the_stretch_cuts_short_is_begun_again(tmp_path):
    assert run(tmp_path, [task(tmp_path, "a", "time.sleep(600)", seconds=1000)], seconds=1) == {}
    assert run(tmp_path, [task(tmp_path, "a", seconds=1000)]) == {"a": None}
    assert stretch.load(tmp_path / "state.json", stretch.State).seconds >= 1


def test_a_job_that_hangs_is_stopped_and_the_next_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(stretch, "GRACE", 0)
    tasks = [task(tmp_path, "a", "time.sleep(600)", seconds=0.1), task(tmp_path, "b", seconds=10)]
    errors = run(tmp_path, tasks)
    assert errors["a"].startswith("stopped after")
    assert errors["b"] is None
    assert not psutil.pid_exists(int((tmp_path / "a/pid").read_text()))


def test_the_estimates_fit_the_time():
    assert sum(GPU.estimates[job.kind] for job in JOBS.values()) <= GPU.total <= 20 * 60
    assert max(GPU.estimates.values()) < GPU.stretch < 9 * 60


def test_time_belongs_to_the_part_that_was_launched_unless_the_device_had_run_dry():
    marks = [
        (0, "waiting", True),
        (5, "prefill", False),
        (6, "waiting", False),
        (8, "drafter", False),
        (11, "target", True),
        (18, "target", False),
        (19, "kernels", False),
    ]
    ms = ms_by_part([Mark(Instant(seconds), *rest) for seconds, *rest in marks])
    assert ms == {"prefill": 5e3, "drafter": 2e3, "target": 7e3, "kernels": 1e3, "waiting": 4e3}


def test_a_pass_within_a_step_takes_its_time_out_of_the_steps(monkeypatch):
    monkeypatch.setattr(timeline.time, "perf_counter", iter([0, 1, 3, 7, 15, 31]).__next__)
    line = Timeline(stream=None)
    with line.running("kernels"), line.running("target"):
        pass
    with line.running("prefill"):
        pass
    monkeypatch.undo()
    wanted = {"kernels": 5e3, "target": 2e3, "waiting": 8e3, "prefill": 16e3, "drafter": 0}
    assert line.split().ms == wanted


def row(speed, replayed=1000, waiting=1):
    split = Split({"target": 100 - waiting, "waiting": waiting}, 1, 1)
    return Row(Served(1, 1, speed, 1, split), Replayed(replayed, 1))


@pytest.mark.parametrize(
    ("ours", "self_check", "step_ratio", "verdicts"),
    [
        (row(995), 4.9, 1.01, ["holds"] * 5),
        (row(985, replayed=1100, waiting=4), 5.1, 1.03, ["MISSED"] * 5),
        (row(1110), None, None, ["MISSED", "holds", "holds", *["not measured"] * 2]),
        (None, 1, 1, [*["open: 1 of 2"] * 3, "holds", "holds"]),
    ],
)
def test_a_target_holds_only_if_every_cell_meets_it(ours, self_check, step_ratio, verdicts):
    cells = small, large = Cell("chat", 1, 1), Cell("chat", 32, 1)
    rows = {(small, OURS): row(1000), (small, STOCK): row(1000), (large, STOCK): row(1000)}
    rows |= {(large, OURS): ours} if ours else {}
    judged = targets(cells, rows, {OURS: self_check}, {"mtp-1": step_ratio})
    assert [one.verdict for one in judged] == verdicts


def trace(prompt, cached=0):
    blocks = {"draft_ids": [[0]] * 2, "draft_confidence": [[0.5]] * 2}
    return Trace(id="t", prompt_ids=[1] * prompt, cached_tokens=cached, output_ids=[5, 6], **blocks)


def test_a_sample_is_seeded_and_its_prefixes_fit_the_cache():
    traces = [trace(length, length - 10) for length in np.linspace(100, 45_000, 60).astype(int)]
    sample = draw(traces, Cell("agents", 4, 8), GPU)
    assert sample == draw(traces, Cell("agents", 4, 8), GPU)
    assert 2 * sum(len(one.prompt_ids) for one in sample) <= GPU.cached_tokens
    with pytest.raises(InputError, match="too long to serve at batch 32"):
        draw(traces[-20:], Cell("agents", 32, 8), GPU)


def test_workloads_are_found_by_their_files_or_by_their_ids(tmp_path):
    assert files_of(SAMPLE, GPU) == dict.fromkeys(["chat", "edit", "copy"], SAMPLE)
    with pytest.raises(InputError, match="has no traces of agents"):
        files_of(tmp_path, CPU)
    for name in ("agents.jsonl.gz", "general.jsonl.gz"):
        (tmp_path / name).touch()
    assert files_of(tmp_path, GPU) == {"agents": tmp_path / "agents.jsonl.gz"}


@pytest.mark.parametrize(
    ("ids", "cached", "fault"),
    [([5, 7], 50, "left the trace"), ([5, 6], 0, "found 0 tokens"), ([5, 6], 99, "found 99")],
)
def test_a_run_that_did_other_work_than_replay_is_void(ids, cached, fault):
    check(trace(100, 50), Answer([5, 6], 1, 0, 0, False, 50))
    with pytest.raises(ServerError, match=fault):
        check(trace(100, 50), Answer(ids, 1, 0, 0, False, cached))


@pytest.mark.parametrize(
    ("changes", "agrees"),
    [
        ({}, True),
        ({"tokens": [1, 3, 9], "ending": "other"}, True),
        ({"tokens": [1, 4]}, False),
        ({"tokens": [1, 9]}, False),
        ({"tokens": [1]}, False),
        ({"ending": "other"}, False),
        ({"logprobs": [-3.0, -1.0]}, False),
        ({"error": "400"}, False),
    ],
)
def test_only_a_near_tie_excuses_another_answer(changes, agrees):
    plain = Reply([1, 2], "text", [-0.1, -1.0], [[(1, -0.1)], [(2, -1.0), (3, -1.2), (4, -2.0)]])
    assert compare(replace(plain, **changes), plain, near_tie=0.5)[0] is agrees


@pytest.mark.parametrize(
    ("failure", "added"),
    [
        ("torch.OutOfMemoryError: no room", CPU.fallback.split()),
        (
            "sglang-hspark: the start-up self-check failed",
            ["--speculative-hspark-self-check", "off"],
        ),
    ],
)
def test_a_server_that_needed_other_flags_is_reported(tmp_path, monkeypatch, failure, added):
    @contextmanager
    def serve(flags, log, *args):
        job.turn.signal("waiting")
        if flags[-len(added) :] != added:
            log.write_text(failure)
            raise ServerError(failure)
        log.write_text("HYBRID_SPARK: the self-check passed in 6.5 s")
        yield SimpleNamespace(get=lambda path: dict.fromkeys(servers.RESOLVED))

    monkeypatch.setattr(servers, "serve", serve)
    job = servers.Context(tmp_path / "work" / OURS, CPU, SAMPLE)
    job.folder.mkdir(parents=True)
    job.turn.signal("go")
    with servers.server_for(job, []):
        report.write(job.folder.parent, CPU, [], stretch.State())
    shown = (tmp_path / "report.md").read_text()
    assert f"STARTED ONLY WITH FALLBACK FLAGS, after: {failure}" in shown
    assert re.search(r"self-check takes under 5 s +\| MISSED +\| 6\.5", shown)
