"""The jobs that serve traces on Qwen3-4B's shape, under replay's rules, and then replay them."""

import json
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

from benchmarks.gpu_report.dummy_qwen import write_models
from benchmarks.gpu_report.figures import Served
from benchmarks.gpu_report.servers import Context, Launch, server_for
from benchmarks.gpu_report.sizes import Cell
from benchmarks.gpu_report.stretch import load
from benchmarks.gpu_report.timeline import Split
from benchmarks.gpu_report.workloads import traces_of, write_traces
from sglang_hspark.bench.client import send_all
from sglang_hspark.bench.columns import BASES
from sglang_hspark.bench.measure import WARM_UP_TOKENS, flush
from sglang_hspark.bench.results import save
from sglang_hspark.bench.workloads import Answer, Job
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.errors import ServerError
from sglang_hspark.options import POLICY
from sglang_hspark.replay.files import Trace
from sglang_hspark.replay.replay import queue_of
from sglang_hspark.replay.requests import Place
from sglang_hspark.server import Server, cause_of

HSPARK = [sys.executable, "-c", "from sglang_hspark.cli.main import main; main()"]
REPLAYS_AT_ONCE = 6
WARM_UP_PROMPT = 512  # tokens


def serve_traces(job: Context, decoding: str) -> None:
    """`decoding` is one of our policies, or "stock"."""
    cells = {c: own for c, own in traces_of(job.traces, job.sizes).items() if _serves(decoding, c)}
    pending = {c: traces for c, traces in cells.items() if not _file(job, c, "served").exists()}
    failures = _serve(job, decoding, pending) if pending else []
    job.turn.signal("done")
    if decoding != "stock":
        with ThreadPoolExecutor(REPLAYS_AT_ONCE if job.sizes.overlaps else 1) as pool:
            list(pool.map(partial(_replay, job, decoding), cells, cells.values()))
    if failures:
        raise ServerError("; ".join(failures))


def _serves(decoding: str, cell: Cell) -> bool:
    if decoding == "stock":
        return cell.workload == "chat"
    return decoding == "hspark" or cell.baselines


def _file(job: Context, cell: Cell, kind: str) -> Path:
    return job.folder / f"{cell.name}.{kind}.json"


def _serve(job: Context, decoding: str, cells: dict[Cell, list[Trace]]) -> list[str]:
    """Why each cell failed that did. The others still run."""
    write_traces([one for traces in cells.values() for one in traces], job.folder / "script.jsonl")
    flags = BASES["dspark"] if decoding == "stock" else [*BASES["hspark"], POLICY.option, decoding]
    flags = [*flags, *write_models(job.folder, job.sizes.shape), *job.sizes.qwen_server.split()]
    # Under DSpark, SGLang would let several places stand empty before it admits a request.
    flags += ["--tokenizer-path", SMALL_MODEL, "--min-free-slots-delay", "1"]
    firsts, failures = accumulate(map(len, cells.values()), initial=0), []
    with server_for(job, flags, "timed_server", DECODING=decoding, DRAFTER="dspark") as server:
        for (cell, traces), first in zip(cells.items(), firsts, strict=False):
            try:
                served = _time(job, server, cell, traces, first)
            except ServerError as error:
                traceback.print_exc()
                failures.append(f"{cell.name}: {cause_of(error)}")
                continue
            if decoding != "stock":
                (job.folder / "curve.json").replace(_file(job, cell, "curve"))
            save(_file(job, cell, "served"), served)
    return failures


def _time(job: Context, server: Server, cell: Cell, traces: list[Trace], first: int) -> Served:
    """The server's limit holds the batch at its size, while as many requests again wait in its
    queue. So a place is filled as soon as it is free, with no trip to the client in between."""
    queue = queue_of(traces, cell.batch)
    jobs = [_job(cell, trace, first + at % len(traces), at) for at, trace in enumerate(queue)]

    def send(some: list[Job], at_once: int = cell.batch) -> tuple[list[Answer], float]:
        return send_all(server.url, {}, some, at_once, lambda: None)

    flush(server)
    start_run(server, cell.batch)
    send([_warm_up(one) for one in jobs[: cell.batch]])
    send(
        [
            one.capped(1)._replace(prompt_ids=one.prompt_ids[: trace.cached_tokens])
            for one, trace in zip(jobs, queue, strict=True)
            if trace.cached_tokens
        ]
    )
    start_run(server, cell.batch)
    answers, seconds = send(jobs, 2 * cell.batch)
    (job.folder / "split.json").unlink(missing_ok=True)
    flush(server)
    for trace, answer in zip(queue, answers, strict=True):
        check(trace, answer)
    return Served(
        requests=len(queue),
        mean_prompt=sum(len(trace.prompt_ids) for trace in queue) / len(queue),
        tokens=sum(len(answer.ids) for answer in answers),
        seconds=seconds,
        split=load(job.folder / "split.json", Split),
    )


def _job(cell: Cell, trace: Trace, number: int, place: int) -> Job:
    """Each place in the queue has a salt of its own, so no two requests share a cached prefix."""
    sampling = {
        "temperature": 0,
        "max_new_tokens": len(trace.output_ids),
        "ignore_eos": True,
        "custom_params": {"trace": number},
    }
    return Job(Place(Path(cell.name), "request", place + 1), trace.prompt_ids, sampling, place + 1)


def _warm_up(job: Job) -> Job:
    """It has no salt, so it leaves nothing in the cache that a timed request could use."""
    return job.capped(WARM_UP_TOKENS)._replace(prompt_ids=job.prompt_ids[-WARM_UP_PROMPT:], twins=0)


def start_run(server: Server, batch: int) -> None:
    reply = server.post("/set_internal_state", server_args={"pp_max_micro_batch_size": batch})
    if reply.json() != [True]:
        raise ServerError(f"the server did not take a batch size of {batch}")


def check(trace: Trace, answer: Answer) -> None:
    """Raises unless the server did the work that replay charges for. It always computes the
    prompt's last token, and may have kept the one that filling its cache gave."""
    if answer.ids != trace.output_ids:
        raise ServerError(f"the output left the trace {trace.id}")
    if abs(answer.cached_tokens - trace.cached_tokens) > 1:
        raise ServerError(
            f"{trace.id} found {answer.cached_tokens} tokens cached, not {trace.cached_tokens}"
        )


def _replay(job: Context, policy: str, cell: Cell, traces: list[Trace]) -> None:
    if not _file(job, cell, "served").exists() or _file(job, cell, "replayed").exists():
        return
    write_traces(traces, path := job.folder / f"{cell.name}.jsonl")
    command = ["nice", *HSPARK, "replay", str(path), "--json"]
    command += ["--cost-curve", str(_file(job, cell, "curve")), "--policy", policy]
    chain = load(job.folder / "launch.json", Launch).rows - 1
    command += ["--batch-size", str(cell.batch), "--max-chain", str(chain)]
    save(_file(job, cell, "replayed"), json.loads(subprocess.check_output(command)))
