"""One server's share of a benchmark: a warm-up, then every run from an empty cache."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from statistics import median
from typing import NamedTuple

from sglang_hspark.bench.agreement import Agreement
from sglang_hspark.bench.client import send_all
from sglang_hspark.bench.results import Cell, Difference, Run, middle
from sglang_hspark.bench.workloads import Answer, Workload
from sglang_hspark.server import PATIENCE, Server

WARM_UP_TOKENS = 16


class Plan(NamedTuple):
    workloads: list[Workload]
    concurrencies: list[int]
    repeats: int
    headers: dict[str, str]
    agreement: Agreement | None  # sampled answers are not compared

    @property
    def requests(self) -> int:
        """That a column is timed on."""
        return self.repeats * sum(sum(workload.sizes.values()) for workload in self.workloads)


def measure(
    server: Server, column: str, plan: Plan, progress: Callable[[str], Callable[[], None]]
) -> Iterator[Cell | None]:
    """Yields wherever another server may take a turn: a cell after each of its runs, else None.
    `progress` names a stage, and gives its counter."""
    if plan.agreement:
        plan.agreement.allow_for(server.get("/server_info")["dtype"])
    cells = list(product(plan.workloads, plan.concurrencies))
    progress("warming up")
    for workload, concurrency in cells:
        jobs = [job.capped(WARM_UP_TOKENS) for job in workload.run_at(concurrency)[:concurrency]]
        send_all(server.url, plan.headers, jobs, concurrency, lambda: None)
    flush(server)
    yield None

    runs: dict[tuple[str, int], list[Run]] = defaultdict(list)
    # Repeats are outermost, so that a slow minute widens the spreads and moves no median.
    for repeat, (workload, concurrency) in product(range(1, plan.repeats + 1), cells):
        done = progress(f"{workload.name} at {concurrency}, run {repeat} of {plan.repeats}")
        jobs = workload.run_at(concurrency)
        answers, seconds = list[Answer](), 0.0
        for leg in [[job] for job in jobs] if concurrency == 1 else [jobs]:
            if answers:
                yield None
            more, took = send_all(server.url, plan.headers, leg, concurrency, done)
            answers, seconds = answers + more, seconds + took
        flush(server)  # before the check too: a faulty server's cache would excuse its tokens
        differences = []
        for job, answer in zip(jobs, answers, strict=True):
            if plan.agreement and (found := plan.agreement.check(server, job, answer)):
                differences.append(found)
        if differences:
            flush(server)
        runs[workload.name, concurrency].append(_run(answers, seconds, differences))
        yield Cell.of(
            runs[workload.name, concurrency],
            compared=plan.agreement is not None,
            workload=workload.name,
            concurrency=concurrency,
            column=column,
            requests=len(jobs),
        )


def flush(server: Server) -> None:
    """Empties the prefix cache, and NGRAM's corpus with it."""
    server.post(f"/flush_cache?timeout={PATIENCE}")


def _run(answers: list[Answer], seconds: float, differences: list[Difference]) -> Run:
    per_token = [
        1000 * (one.last_token - one.first_token) / (len(one.ids) - 1)
        for one in answers
        if len(one.ids) > 1
    ]
    return Run(
        seconds,
        output_tokens=sum(len(one.ids) for one in answers),
        steps=sum(one.steps for one in answers),
        ttft_ms=1000 * median(one.first_token for one in answers),
        tpot_ms=middle(per_token),
        differences=differences,
    )
