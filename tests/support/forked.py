"""Starts a test's server as a fork of a process that has already imported SGLang's dependencies,
which take most of a launch. SGLang and our own code are still imported afresh, in their order."""

import multiprocessing.forkserver
import os
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import psutil

PRELOADED = """
    torch torch._dynamo torch._inductor.compile_fx torchvision triton flashinfer cutlass timm
    transformers.modeling_utils transformers.processing_utils transformers.generation.utils
    xgrammar scipy.optimize scipy.signal pandas openai fastapi aiohttp IPython
"""


def _run(argv, log, env):
    import torch

    os.environ.clear()
    os.environ.update(env)
    if threads := env.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).parent))
    runpy.run_path(argv[0], run_name="__main__")


class Forked(psutil.Process):
    """Stands for `psutil.Popen` in `serve`, for a `command` that runs a script."""

    def __init__(self, command, stdout, stderr, env):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED.split())
        with patch.dict(os.environ):
            os.environ.pop("TRITON_INTERPRET", None)
            multiprocessing.forkserver.ensure_running()
        self._child = context.Process(
            target=_run, args=([*map(str, command[1:])], stdout.name, env)
        )
        self._child.start()
        super().__init__(self._child.pid)

    def poll(self):
        return self._child.exitcode

    def wait(self):
        self._child.join()
