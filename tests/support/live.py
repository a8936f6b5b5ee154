"""Live servers, and Transformers as the reference for what they must answer."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sglang_hspark.server import serve
from support.drafters import flags_for
from support.forked import Forked

DTYPE = "float16" if torch.cuda.is_available() else "float32"
# Rows cost next to nothing, so chains are long whatever the machine.
CHEAP_ROWS = {"base_ms": 10, "verify_tokens": [0, 256], "verify_ms": [0, 2]}
DEAR_ROWS = CHEAP_ROWS | {"verify_ms": [0, 60]}  # only a copy pays for a wide step
EVEN = "--speculative-hspark-verification", "even"
FEW_TIERS = "--max-running-requests", 6, "--speculative-hspark-max-chain", 31
FEW_GRAPHS = *FEW_TIERS, "--cuda-graph-bs-decode", 1, 2, 6  # recording takes a second a tier
GRAPHS_A_STEP = 5  # draft, select, verify, sample, commit
WAYS_IN = [(path, stream) for path in ("generate", "chat") for stream in (False, True)]


def clean_env(**extra):
    """The kernel tests' interpreter stays out of the servers unless asked for."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | extra


def together(function, items):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


class Live:
    def __init__(self, server, folder, graphs):
        self.server, self.folder, self.graphs = server, folder, graphs

    def generate(self, ids, tokens, request=None, **sampling):
        sampling = {"temperature": 0, "max_new_tokens": tokens, **sampling}
        body = {"input_ids": ids, "sampling_params": sampling, **(request or {})}
        return self.server.post("/generate", **body).json()

    def answer(self, reference, prompt, tokens, path, stream):
        """The greedy answer to a user's message: ids from /generate, text from the chat API."""
        if path == "generate":
            sampling = {"temperature": 0, "max_new_tokens": tokens}
            body = {"input_ids": reference.encode(prompt), "sampling_params": sampling}
            if stream:
                return list(self.server.stream("/generate", **body))[-1]["output_ids"]
            return self.server.post("/generate", **body).json()["output_ids"]
        messages = [{"role": "user", "content": prompt}]
        body = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": tokens}
        if stream:
            chunks = self.server.stream("/v1/chat/completions", **body)
            return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        reply = self.server.post("/v1/chat/completions", **body).json()
        return reply["choices"][0]["message"]["content"]

    def assert_exact(self, reference, prompts, tokens, path="generate", stream=False, alone=False):
        def ask(prompt):
            return self.answer(reference, prompt, tokens, path, stream)

        wanted = [reference.generate(tuple(reference.encode(p)), tokens) for p in prompts]
        if path == "chat":
            wanted = reference.tokenizer.batch_decode(wanted, skip_special_tokens=True)
        assert (list(map(ask, prompts)) if alone else together(ask, prompts)) == wanted

    @contextmanager
    def unwatched(self):
        """Within the block nothing looks for host reads, which takes most of a tiny step's time."""
        (self.folder / "unwatched").touch()
        yield
        (self.folder / "unwatched").unlink()
        self.generate([40], 4)  # the watch must see the steps whose results are still to be read

    @contextmanager
    def steps(self):
        """Yields a list, which then holds the decode steps that ran within the block."""
        log, steps = self.folder / "steps.jsonl", []
        log.write_text("")
        yield steps
        steps += map(json.loads, log.read_text().split("\n")[:-1])


@contextmanager
def live(folder, model, *flags, curve=None, watched=True, graphs=False, **env):
    flags = ["--model-path", str(model), "--dtype", DTYPE, "--random-seed", "0", *flags]
    flags.append("--sleep-on-idle")  # or it takes a core from the test
    if curve:
        (folder / "curve.json").write_text(json.dumps(curve))
        flags += ["--speculative-hspark-cost-curve", folder / "curve.json"]
    options = {"launcher": [Path(__file__).with_name("watched_server.py")]} if watched else {}
    env = {"HSPARK_CACHE_DIR": str(folder)} | env
    if watched and not torch.cuda.device_count() and "TRITON_INTERPRET" not in env:
        options["popen"] = Forked
    env = clean_env(WATCH=str(folder), HSPARK_CPU_GRAPHS=str(int(graphs)), **env)
    with serve(list(map(str, flags)), folder / "server.log", env=env, **options) as server:
        yield Live(server, folder, graphs)


def live_tiny(folder, tiny, *flags, algorithm="HYBRID_SPARK", drafter="dspark", **options):
    flags += "--speculative-algorithm", algorithm, *flags_for(drafter, tiny)
    return live(folder, tiny / "target", *flags, OMP_NUM_THREADS="1", **options)


class Reference:
    def __init__(self, model):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.generate = cache(self._generate)

    def encode(self, prompt):
        messages = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def _generate(self, ids, tokens):
        ids = torch.tensor([ids])
        out = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
        )
        return out[0, ids.shape[1] :].tolist()

    @torch.no_grad()
    def logits(self, ids, output):
        """[len(output), vocab]: what the model gives before each token of `output`."""
        return self.model(torch.tensor([ids + output[:-1]])).logits[0, len(ids) - 1 :]
