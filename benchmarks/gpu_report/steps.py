"""The jobs that time a chat step with each other kind of drafter: ours, and SGLang's own."""

import random

from benchmarks.gpu_report.dummy_qwen import write_models
from benchmarks.gpu_report.servers import Context, server_for
from benchmarks.gpu_report.stretch import load
from benchmarks.gpu_report.timeline import Split
from benchmarks.gpu_report.traces import start_run
from sglang_hspark.bench.columns import CHOOSES
from sglang_hspark.bench.measure import flush
from sglang_hspark.bench.results import save
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.options import ALGORITHM, PEER
from sglang_hspark.server import Server

PROMPT, WARM_UP = 512, 16  # tokens
CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"


def time_steps(job: Context, kind: str, decoding: str) -> None:
    """`decoding` is "hspark" or "stock". Each batch size's Split goes to steps.json."""
    batches = job.sizes.step_batches
    flags = [CHOOSES, PEER if decoding == "stock" else ALGORITHM, "--tokenizer-path", SMALL_MODEL]
    flags += [*write_models(job.folder, job.sizes.shape, kind), *CHAIN.split() * (kind != "dflash")]
    flags += [
        "--max-running-requests",
        str(batches[-1]),
        "--cuda-graph-backend-prefill",
        "disabled",
    ]
    flags += ["--cuda-graph-bs-decode", *map(str, batches)]
    splits = {}
    with server_for(job, flags, "timed_server", DECODING=decoding, DRAFTER=kind) as server:
        for batch in batches:
            for tokens in (WARM_UP, job.sizes.step_tokens):
                _run(server, batch, tokens)
            splits[batch] = load(job.folder / "split.json", Split)
            save(job.folder / "steps.json", splits)


def _run(server: Server, batch: int, tokens: int) -> None:
    """With copying off, so that the requests keep together."""
    prompts = [random.Random(at).choices(range(1000), k=PROMPT) for at in range(batch)]
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    sampling["custom_params"] = {"hspark_copy": False}
    start_run(server, batch)
    server.post("/generate", input_ids=prompts, sampling_params=sampling)
    flush(server)
