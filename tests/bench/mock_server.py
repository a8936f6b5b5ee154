"""The part of SGLang's HTTP API that bench uses. It imports nothing heavy, so it starts at once.

An answer counts up from the prompt's length, and a token's logprob is minus a tenth of its id.
Every request is logged to standard output, one JSON object a line.
"""

import argparse
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--host", "--model-path", "--dtype", "--speculative-algorithm", "--key", "--fault"):
    parser.add_argument(flag)
parser.add_argument("--resolves-to", default="DSPARK")
parser.add_argument("--port", type=int)
parser.add_argument("--swerve", type=int, default=0, help="added to the token at position 5")
parser.add_argument("--incremental", action="store_true")
args, _ = parser.parse_known_args()
STEP = 4 if args.speculative_algorithm else 1  # tokens
lock, running, flushes = threading.Lock(), 0, 0


def log(**fields):
    with lock:
        print(json.dumps(fields), flush=True)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        if body is not None:
            self.wfile.write(json.dumps(body).encode())

    def event(self, body):
        self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())

    def allowed(self):
        return not args.key or self.headers["Authorization"] == f"Bearer {args.key}"

    def do_GET(self):
        status = 200 if self.allowed() or self.path == "/health" else 401
        info = {"tokenizer_path": args.model_path, "dtype": args.dtype}
        self.reply(status, info | {"speculative_algorithm": args.resolves_to})

    def do_POST(self):
        global flushes
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.allowed():
            self.reply(401, "Unauthorized")
        elif self.path.startswith("/flush_cache"):
            flushes += 1
            log(flush=True)
            self.reply(200, "Cache flushed.")
        elif asked := body.get("token_ids_logprob"):
            log(probe=body["input_ids"])
            logprobs = [[[-token / 10, token, None] for token in asked]]
            self.reply(200, {"meta_info": {"output_token_ids_logprobs": logprobs}})
        elif len(body["input_ids"]) > 1000:
            self.reply(400, "The input is longer than the model's context length.")
        else:
            self.generate(body, args.fault if flushes > 1 else None)  # one run goes well

    def generate(self, body, fault):
        global running
        with lock:
            running += 1
        log(request=body, running=running, at=time.time())
        first, limit = len(body["input_ids"]), body["sampling_params"]["max_new_tokens"]
        ids = [first + at + args.swerve * (at == 5) for at in range(limit + (fault == "overrun"))]
        stop = body["sampling_params"]["stop"]
        self.reply(200)
        time.sleep(600 if fault == "hang" else 0.05)
        ends = [*range(STEP, len(ids), STEP), len(ids)]
        for steps, (start, end) in enumerate(zip([0, *ends], ends, strict=False), start=1):
            info = {"completion_tokens": end, "finish_reason": None}
            if end == len(ids):
                with lock:
                    running -= 1
                if fault == "die":
                    os._exit(1)
                if fault == "error":
                    return self.event({"error": {"message": "out of memory"}})
                info["finish_reason"] = (
                    {"type": "stop", "matched": stop} if stop else {"type": "length"}
                )
                info |= {"spec_verify_ct": steps} if args.speculative_algorithm else {}
            shown = ids[start * args.incremental : end]
            self.event({"text": "x" * len(shown), "output_ids": shown, "meta_info": info})


if args.speculative_algorithm == "NGRAM":
    sys.exit("Traceback (most recent call last):\nValueError: no trees here\nShutting down")
log(flags=sys.argv[1:], pid=os.getpid(), cache=os.environ.get("HSPARK_CACHE_DIR"))
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer((args.host, args.port), Handler).serve_forever()
