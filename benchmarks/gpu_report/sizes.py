"""All that differs between the report on a GPU and its rehearsal on a CPU."""

import os
from typing import Any, NamedTuple

import torch

from sglang_hspark.errors import InputError

# The drafters whose chat steps are timed beside stock's. EAGLE runs as EAGLE-3 does. MTP is timed
# on a model with gated delta, which is verified evenly.
OTHER_DRAFTERS = "eagle3", "mtp", "dflash"


class Cell(NamedTuple):
    """One timed run of traces. They are repeated to fill the queue, as in replay."""

    workload: str
    batch: int
    traces: int
    baselines: bool = True  # whether there is time to serve it under the other policies too

    @property
    def name(self) -> str:
        return f"{self.workload}-{self.batch}"


class Sizes(NamedTuple):
    stretch: float  # seconds, as are the next two
    total: float
    estimates: dict[str, float]  # of each kind of job, from when its turn comes
    overlaps: bool  # later jobs import while this one runs, and earlier ones replay
    compiles: bool
    absent: dict[str, str]  # the jobs that cannot run, and why
    every_server: str  # flags, as are the next four
    our_server: str
    bundled_peer: str  # for SGLang's own decodings, where its prebuilt kernels are missing
    fallback: str  # for a server that did not start
    qwen_server: str
    bench: str  # arguments of `hspark bench`
    tests: str  # and of pytest
    feature_tokens: int
    step_batches: list[int]  # at which the other drafters are timed, over so many tokens
    step_tokens: int
    shape: dict[str, Any]  # changes to Qwen3-4B's
    cells: list[Cell]  # the most valuable first
    cached_tokens: int  # that the prefix cache can hold for a cell
    longest: tuple[int, int] | None  # a trace's prompt and output are cut to these


GPU = Sizes(
    stretch=500,
    total=1200,
    estimates={
        "compile": 100,
        "peer": 40,
        "reference": 25,
        "default": 110,
        "policy": 150,
        "stock": 65,
        "steps": 25,
        "selection": 25,
        "tests": 150,
    },
    overlaps=True,
    compiles=True,
    absent={},
    every_server="",
    our_server="",
    bundled_peer="--attention-backend flashinfer",
    fallback="--attention-backend flashinfer --cuda-graph-backend-prefill disabled "
    "--mem-fraction-static 0.8",
    qwen_server="--max-running-requests 128",
    bench="--concurrency 1 8 32 --num-requests 4 16 32 --repeats 3",
    tests="--numprocesses 10 --dist loadgroup",
    feature_tokens=140,
    step_batches=[1, 4, 32],
    step_tokens=128,
    shape={},
    cells=[
        Cell("agents", 4, 16),
        Cell("edit-light", 4, 16),
        *(Cell("chat", batch, 32) for batch in (4, 32, 128)),
        Cell("chat", 1, 12),
        Cell("agents", 1, 6),
        Cell("edit-medium", 4, 16),
        Cell("edit-heavy", 4, 16),
        Cell("edit-tools", 4, 16),
        Cell("edit-light", 1, 4),
        Cell("edit-light", 32, 16, baselines=False),
        *(
            Cell(kind, batch, 8) for kind in ("edit", "copy") for batch in (1, 4, 32)
        ),  # the sample's
    ],
    cached_tokens=250_000,
    longest=None,
)

CPU = Sizes(
    stretch=270,
    total=7200,
    estimates=dict.fromkeys(GPU.estimates, 70),
    overlaps=False,
    compiles=False,
    absent={"smollm-ngram": "the CPU platform has no NGRAM"},
    every_server="--max-total-tokens 8192 --max-running-requests 2 --cuda-graph-bs-decode 1 2",
    our_server="--speculative-hspark-max-chain 15",
    bundled_peer="",
    fallback="--disable-cuda-graph",
    qwen_server="",
    bench="--concurrency 1 2 --num-requests 2 --repeats 1 --max-tokens 24",
    tests="-k 'gpu or allocate'",
    feature_tokens=24,
    step_batches=[1, 2],
    step_tokens=8,
    shape={
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
    },
    cells=[
        *(Cell(workload, 2, 3) for workload in ("agents", "edit-light", "chat", "edit")),
        Cell("chat", 1, 2),
    ],
    cached_tokens=6000,
    longest=(400, 48),
)


def sizes_here() -> Sizes:
    """The rehearsal must be asked for, so that a host whose GPU is not found says so at once."""
    if torch.cuda.is_available():
        return GPU
    if os.environ.get("HSPARK_CPU_GRAPHS") != "1":
        raise InputError("torch finds no GPU; set HSPARK_CPU_GRAPHS=1 to rehearse on the CPU")
    return CPU
