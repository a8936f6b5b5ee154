"""Servers that the shell scripts in examples/ start."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

from sglang_hspark.server import serve
from support.live import DTYPE, Live, clean_env

EXAMPLES = Path(__file__).parents[2] / "examples"
BECOME_A_SHELL = "import os, sys; os.execvp('sh', ['sh', *sys.argv[1:]])"


@contextmanager
def served_by(script, folder, **env):
    env = clean_env(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", **env)
    flags, launcher = (
        ["--dtype", DTYPE, "--random-seed", "0"],
        ["-c", BECOME_A_SHELL, EXAMPLES / script],
    )
    with serve(flags, folder / "server.log", launcher, env) as server:
        yield Live(server, folder, graphs=False)
