"""Starts a job's server, and notes how it was launched."""

import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.gpu_report.sizes import Sizes
from benchmarks.gpu_report.stretch import Turn
from sglang_hspark.bench.results import save
from sglang_hspark.cost.cache import FOLDER_VARIABLE
from sglang_hspark.errors import ServerError
from sglang_hspark.options import ALGORITHM
from sglang_hspark.server import Server, cause_of, serve

IS_BUNDLED = (Path(__file__).parents[2] / "packed").is_dir()
RESOLVED = "attention_backend", "speculative_num_draft_tokens"
NO_SELF_CHECK = "--speculative-hspark-self-check off"
JOB_FOLDER = "GPU_REPORT_JOB"  # the variable that tells a server's hooks where to write


class Context(NamedTuple):
    """What a job is given."""

    folder: Path  # its own; the other jobs' lie beside it
    sizes: Sizes
    traces: Path

    @property
    def turn(self) -> Turn:
        return Turn(self.folder)


class Launch(msgspec.Struct):
    flags: list[str]
    attention: str | None
    rows: int | None  # that a request may verify in a step
    seconds: float  # from its turn until it answered
    self_check_seconds: float | None
    first_failure: str | None  # why it did not start without the fallback's flags


@contextmanager
def server_for(
    job: Context, flags: Sequence[str], launcher: str = "gated_server", **variables: str
) -> Iterator[Server]:
    """A default that fails is a finding. So that it does not cost the report every figure, the
    server is then started again: without the self-check if that stopped it, and otherwise with
    the flags that have been seen to work."""
    sizes, failure = job.sizes, None
    own = sizes.our_server if ALGORITHM in flags else sizes.bundled_peer * IS_BUNDLED
    flags = [*flags, *shlex.split(sizes.every_server), *shlex.split(own)]
    env = os.environ | variables | {JOB_FOLDER: str(job.folder), FOLDER_VARIABLE: str(job.folder)}
    command, log = ["-m", f"{__package__}.{launcher}"], job.folder / "server.log"
    with ExitStack() as stack:
        try:
            server = stack.enter_context(serve(flags, log, command, env))
        except ServerError as error:
            failure = cause_of(error)
            unchecked = "self-check failed" in log.read_text(errors="replace")
            flags += shlex.split(NO_SELF_CHECK if unchecked else sizes.fallback)
            log.replace(log.with_name("first-server.log"))
            server = stack.enter_context(serve(flags, log, command, env))
        seconds, info = time.time() - job.turn.began(), server.get("/server_info")
        checks = re.findall(r"self-check passed in ([\d.]+) s", log.read_text(errors="replace"))
        checked = sum(map(float, checks)) if checks else None
        resolved = (info[name] for name in RESOLVED)
        save(job.folder / "launch.json", Launch(flags, *resolved, seconds, checked, failure))
        yield server
