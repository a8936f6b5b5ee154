"""`hspark record`: traces of a real model and drafter, from a server that drafts at every token."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from xopen import xopen

from sglang_hspark.cli.common import check_output, console, progress_bar, served_tokenizer
from sglang_hspark.cost.curve import ANY_CURVE
from sglang_hspark.errors import ServerError
from sglang_hspark.options import ALGORITHM, BLOCKS_KEY, COST_CURVE, POLICY, RECORD
from sglang_hspark.replay.files import Trace
from sglang_hspark.replay.requests import Place, read_requests
from sglang_hspark.server import Server, serve

AT_ONCE = 32  # requests


def run(args: Namespace) -> None:
    check_output(args.output, args.requests)
    requests = read_requests(args.requests)
    tokenizer = served_tokenizer(args.model_path, args.server_flags)
    prompts = {place: request.prompt_ids(tokenizer, place) for place, request in requests.items()}

    def trace_of(server: Server, place: Place) -> Trace:
        request = requests[place]
        sampling = request.sampling(args.max_tokens)
        try:
            reply = server.post("/generate", input_ids=prompts[place], sampling_params=sampling)
        except ServerError as error:
            raise ServerError(f"{place}: {error}") from error
        answer = reply.json()
        blocks = answer["meta_info"][BLOCKS_KEY]
        return Trace(
            id=place.number if request.id is None else request.id,
            tokenizer=args.model_path,
            prompt_ids=prompts[place],
            cached_tokens=answer["meta_info"]["cached_tokens"],
            output_ids=answer["output_ids"],
            draft_ids=[block for block, _ in blocks],
            draft_confidence=[confidence for _, confidence in blocks],
        )

    console.print("Starting a server, in about a minute...")
    with TemporaryDirectory() as folder, ThreadPoolExecutor(AT_ONCE) as pool:
        curve = Path(folder, "curve.json")  # no draft is verified, so no step need be timed
        curve.write_bytes(msgspec.json.encode(ANY_CURVE))
        flags = ["--model-path", args.model_path, *args.server_flags]
        flags += ["--speculative-algorithm", ALGORITHM, POLICY.option, RECORD]
        with (
            serve([*flags, COST_CURVE.option, str(curve)], Path(folder, "server.log")) as server,
            xopen(args.output, "wb", threads=0) as output,
            progress_bar() as bar,
        ):
            traces = pool.map(lambda place: trace_of(server, place), requests)
            for trace in bar.track(traces, len(requests), description="Recording"):
                output.write(msgspec.json.encode(trace) + b"\n")
    console.print(f"Wrote {len(requests)} traces to {args.output}")
