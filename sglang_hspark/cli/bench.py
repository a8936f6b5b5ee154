"""`hspark bench`: checks the options, then takes the columns in turn and keeps what finishes."""

import os
import re
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from rich.progress import Progress

from sglang_hspark.bench import columns, report
from sglang_hspark.bench.agreement import Agreement
from sglang_hspark.bench.appended import Appended
from sglang_hspark.bench.columns import Column
from sglang_hspark.bench.results import Results, save
from sglang_hspark.bench.workloads import SAMPLES, Workload, jobs_of, names_of
from sglang_hspark.cli.arguments.bench import COLUMNS, CONCURRENCIES, FILE_REQUESTS, SAMPLE_REQUESTS
from sglang_hspark.cli.common import (
    check_output,
    hardware,
    model_flags,
    progress_bar,
    served_tokenizer,
)
from sglang_hspark.cost.cache import FOLDER_VARIABLE
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.errors import InputError, ServerError
from sglang_hspark.replay.requests import read_requests
from sglang_hspark.server import Server, cause_of, connect, serve

if TYPE_CHECKING:
    from sglang_hspark.bench.measure import Plan

JSON, TABLE, PLOT, APPENDED = "results.json", "results.md", "speed.png", "appended.json"
RUNNING = 48  # requests; SGLang's default limit under speculation, which all columns get


def run(args: Namespace) -> None:
    least = _least_requests(args)
    chosen = _columns(args)
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    model = _model(args, chosen, headers)
    workloads = _workloads(args, model, least)
    folder = _folder(args)
    if not args.base_url:
        common = [*model_flags(model), "--max-running-requests", str(max(RUNNING, *least))]
        common += ["--sleep-on-idle"] * args.side_by_side  # else a scheduler spins as it waits
        chosen = [one._replace(flags=common + (one.flags or [])) for one in chosen]

    results = Results(
        model=model,
        hardware="servers that were already running" if args.base_url else hardware(),
        temperature=args.temperature,
        workloads={workload.name: workload.available for workload in workloads},
        servers={column.name: column.url or column.flags for column in chosen},
        side_by_side=args.side_by_side,
    )
    earlier = Appended.open(folder / APPENDED, results, workloads) if args.append else None

    from sglang_hspark.bench.measure import Plan  # only once the input is known to be good

    agreement = None if args.temperature else earlier.agreement if earlier else Agreement()
    plan = Plan(workloads, list(least), args.repeats, headers, agreement)
    try:
        with progress_bar() as bar:
            _take_turns(chosen, plan, results, folder, bar)
        results.complete = True
    finally:
        _finish(earlier.add(results, folder / APPENDED) if earlier else results, folder, args.json)
    if not results.cells or results.failed:
        raise ServerError(f"not every server could be timed; the logs are in {folder}")
    if faulty := {cell.column: None for cell in results.cells if cell.outputs == "differ"}:
        raise ServerError(f"the outputs of {', '.join(faulty)} differ by more than a near tie")


def _least_requests(args: Namespace) -> dict[int, int | None]:
    """By concurrency."""
    concurrencies, counts = args.concurrency or CONCURRENCIES, args.num_requests or [None]
    if len(counts) not in (1, len(concurrencies)):
        raise InputError(
            f"--num-requests has {len(counts)} numbers: give one, or one for each concurrency"
        )
    return dict(zip(concurrencies, counts * len(concurrencies), strict=False))


def _columns(args: Namespace) -> list[Column]:
    if not args.base_url:
        chosen = [
            columns.launched(text, args.server_flags)._replace(by_default=not args.columns)
            for text in args.columns or COLUMNS
        ]
    elif unused := ["--columns"] * bool(args.columns) + args.server_flags:
        raise InputError(f"{unused[0]} is for servers that bench starts; drop it, or --base-url")
    else:
        chosen = list(map(columns.running, args.base_url))
    names = [column.name for column in chosen]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two columns are named {twice[0]!r}; start one with NAME=")
    return chosen


def _model(args: Namespace, chosen: list[Column], headers: dict[str, str]) -> str:
    """Running servers are all asked, so that a wrong address shows before any is timed."""
    served = []
    for url in [column.url for column in chosen if column.url]:
        with connect(url) as server:
            server.http.headers.update(headers)
            served.append(server.get("/model_info")["tokenizer_path"])
    if len(set(served)) > 1 and not args.model_path:
        raise InputError(
            f"the servers have {' and '.join(dict.fromkeys(served))}; "
            "if those are one model, name it with --model-path"
        )
    return args.model_path or next(iter(served), SMALL_MODEL)


def _workloads(args: Namespace, model: str, least: dict[int, int | None]) -> list[Workload]:
    files = {path: read_requests(path) for path in args.requests or SAMPLES}
    tokenizer, workloads = served_tokenizer(model, args.server_flags), []
    for name, requests in zip(names_of(list(files)), files.values(), strict=True):
        usual = min(len(requests), FILE_REQUESTS) if args.requests else SAMPLE_REQUESTS
        sizes = {at_once: max(at_once, count or usual) for at_once, count in least.items()}
        jobs = jobs_of(requests, max(sizes.values()), tokenizer, args.max_tokens, args.temperature)
        workloads.append(Workload(name, jobs, len(requests), sizes))
    return workloads


def _folder(args: Namespace) -> Path:
    if args.append and not args.output:
        raise InputError("--append needs --output, the folder that the runs share")
    folder = args.output or Path(time.strftime("hspark-bench-%Y%m%d-%H%M%S"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder} ({error.strerror})") from error
    for name in (JSON, TABLE, PLOT, APPENDED):
        check_output(folder / name, *(args.requests or []))
    return folder


def _take_turns(
    chosen: list[Column], plan: "Plan", results: Results, folder: Path, bar: Progress
) -> None:
    bar.add_task("", total=len(chosen) * plan.requests)
    with ExitStack() as stack:
        turns = []
        for at, column in enumerate(chosen, start=1):
            log = folder / f"{at}-{re.sub(r'[^A-Za-z0-9]+', '-', column.name)[:60]}.log"
            turns.append(stack.enter_context(closing(_turns(column, plan, results, log, bar))))
        deque(zip_longest(*turns) if results.side_by_side else chain(*turns), maxlen=0)


def _turns(
    column: Column, plan: "Plan", results: Results, log: Path, bar: Progress
) -> Generator[None, None, None]:
    """Its server is up from the first to the last."""
    from sglang_hspark.bench.measure import measure

    (task,) = bar.task_ids

    def progress(stage: str) -> Callable[[], None]:
        words = f"{column.name}: {stage}"
        bar.update(task, description=words)
        if bar.disable:
            print(words, file=sys.stderr)
        return lambda: bar.advance(task)

    progress("starting")
    with ExitStack() as stack:
        reasons = results.skipped
        try:
            server = stack.enter_context(_server_of(column, log))
            server.http.headers.update(plan.headers)
            reasons = results.failed
            if column.by_default and column.name == columns.STOCK:
                column = _named_for_dspark(column, server, results)
            for cell in measure(server, column.name, plan, progress):
                if cell:
                    results.keep(cell)
                    save(log.with_name(JSON), results)
                yield
        except ServerError as error:
            if column.name == columns.PLAIN and not results.cells:
                raise  # what stops plain decoding would stop them all
            reasons[column.name] = cause_of(error)
            bar.advance(task, plan.requests)


def _named_for_dspark(column: Column, server: Server, results: Results) -> Column:
    """Stock DSPARK has a column of its own name, which readers of the results look for."""
    if server.get("/server_info")["speculative_algorithm"] != "DSPARK":
        return column
    results.servers = {
        columns.DSPARK if name == column.name else name: flags
        for name, flags in results.servers.items()
    }
    return column._replace(name=columns.DSPARK)


@contextmanager
def _server_of(column: Column, log: Path) -> Iterator[Server]:
    """Ours time their own cost curves: one cached on a busier day would skew the result."""
    with TemporaryDirectory() as cache:
        env = {FOLDER_VARIABLE: cache, **os.environ}
        with connect(column.url) if column.url else serve(column.flags or [], log, env=env) as one:
            yield one


def _finish(results: Results, folder: Path, as_json: bool) -> None:
    if not (results.cells or results.complete):
        return
    save(folder / JSON, results)
    table = report.markdown(results)
    (folder / TABLE).write_text(table + "\n", encoding="utf-8")
    print(results.encode().decode().rstrip() if as_json else table, flush=True)
    (folder / PLOT).unlink(missing_ok=True)
    if results.cells:
        report.plot(results, folder / PLOT)
        print(f"\nWrote {JSON}, {TABLE} and {PLOT} to {folder}", file=sys.stderr)
