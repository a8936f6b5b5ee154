"""The jobs on SmolLM2's real weights. Each adds a column to one run of `hspark bench`."""

import shlex

from benchmarks.gpu_report import features
from benchmarks.gpu_report.servers import Context, server_for
from benchmarks.gpu_report.stretch import load
from sglang_hspark.bench import measure  # noqa: F401  (slow, so imported before the job's turn)
from sglang_hspark.bench.columns import BASES
from sglang_hspark.bench.results import save
from sglang_hspark.cli.bench import RUNNING
from sglang_hspark.cli.main import main
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.errors import ServerError
from sglang_hspark.server import Server

MODEL = ["--model-path", SMALL_MODEL]


def bench_peer(job: Context, column: str) -> None:
    with server_for(
        job, [*MODEL, *BASES[column], "--max-running-requests", str(RUNNING)]
    ) as server:
        _bench(job, server, column)


def record_reference(job: Context) -> None:
    """With overlap, plain decoding applies penalties a token late. And it sends an unstreamed
    reply on every 50 tokens, which leaves in the text the start of a stop string across one."""
    flags = [*MODEL, "--disable-overlap-schedule", "--cuda-graph-backend-prefill", "disabled"]
    flags += ["--max-running-requests", "4"]
    with server_for(job, flags, SGLANG_FORCE_STREAM_INTERVAL="1000000") as server:
        replies = features.ask_all(server, job.sizes.feature_tokens, ranked=True)
    save(job.folder / "replies.json", replies)


def default_launch(job: Context) -> None:
    """The README's command."""
    with server_for(job, [*MODEL, *BASES["hspark"]]) as server:
        dtype = server.get("/server_info")["dtype"]
        try:
            _bench(job, server, "hspark")
        finally:  # wrong tokens in the benchmark make the features' answers all the more telling
            ours = features.ask_all(server, job.sizes.feature_tokens, ranked=False)
            plain = load(
                job.folder.with_name("smollm-reference") / "replies.json", features.Replies
            )
            compared = features.compare_all(ours, plain, dtype) if plain else []
            save(job.folder / "features.json", compared)
    if not compared:
        raise ServerError("the features were not compared, as smollm-reference gave no answers")
    if faulty := [one.feature for one in compared if not one.agrees]:
        raise ServerError(f"these differ from plain decoding: {', '.join(faulty)}")


def _bench(job: Context, server: Server, column: str) -> None:
    output = "--output", str(job.folder.with_name("bench")), "--append"
    main(["bench", "--base-url", f"{column}={server.url}", *output, *shlex.split(job.sizes.bench)])
