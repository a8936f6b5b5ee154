"""Sends a run's requests through SGLang's own benchmark client."""

import asyncio
import io
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from sglang_hspark.bench import events
from sglang_hspark.bench.workloads import Answer, Job
from sglang_hspark.errors import ServerError
from sglang_hspark.hooks import apply

with warnings.catch_warnings():  # of kernels that a client has no use for
    warnings.simplefilter("ignore")
    from sglang.benchmark import serving
    from sglang.benchmark.stream_metrics import validate_finish_reason
    from sglang.benchmark.utils import set_ulimit

apply(events.HOOKS)

# The client reads these from a global. Each request replaces the sampling that they make.
SETTINGS = {
    "temperature": 0,
    "top_p": 1,
    "disable_ignore_eos": True,
    "disable_stream": False,
    "return_logprob": False,
    "return_routed_experts": False,
    "logprob_start_len": -1,
    "top_logprobs_num": 0,
    "token_ids_logprob": None,
}


def send_all(
    url: str, headers: dict[str, str], jobs: list[Job], concurrency: int, done: Callable[[], None]
) -> tuple[list[Answer], float]:
    """The answers, and the seconds for all. A request leaves whenever another returns."""
    header = [f"{name}={value}" for name, value in headers.items()]
    serving.set_global_args(Namespace(**SETTINGS, header=header))

    async def send(job: Job, turns: asyncio.Semaphore) -> Answer:
        async with turns:
            output = await serving.async_request_sglang_generate(_input(url, job))
        done()
        try:
            return _answer(output)
        except RuntimeError as error:
            raise ServerError(f"{job.place}: {error}") from error

    async def run() -> tuple[list[Answer], float]:
        turns, start = asyncio.Semaphore(concurrency), time.perf_counter()
        answers = await asyncio.gather(*(send(job, turns) for job in jobs))
        return answers, time.perf_counter() - start

    with redirect_stdout(io.StringIO()):  # the client prints the errors that it also returns
        set_ulimit()  # a socket for each request under way
        return asyncio.run(run())


def _input(url: str, job: Job) -> Any:
    # A repeat must not find its twin's prompt in the prefix cache.
    salt = {"cache_salt": str(job.twins)} if job.twins else {}
    return serving.RequestFuncInput(
        prompt=job.prompt_ids,
        api_url=url + "/generate",
        prompt_len=len(job.prompt_ids),
        output_len=job.sampling["max_new_tokens"],
        model=None,
        lora_name=None,
        image_data=None,
        extra_request_body={"sampling_params": job.sampling, **salt},
    )


def _answer(output: Any) -> Answer:
    if not output.success:
        raise RuntimeError(output.error.strip().splitlines()[-1])
    event = getattr(output, "last_event", {})
    if "error" in event:
        raise RuntimeError(event["error"].get("message"))
    if not (info := event.get("meta_info", {})).get("finish_reason"):
        raise RuntimeError("the stream ended before the answer did")
    validate_finish_reason(info["finish_reason"], ignore_eos=False)
    steps = info.get("spec_verify_ct") or len(output.output_ids)
    # The client's clock starts at the first text, which an answer that only stops never has.
    first_token = output.ttft or output.latency
    at_stop = isinstance(info["finish_reason"].get("matched"), str)
    cached = info.get("cached_tokens", 0)
    return Answer(output.output_ids, steps, first_token, output.latency, at_stop, cached)
