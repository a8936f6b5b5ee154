"""`sglang.launch_server`, which stops after its imports until its job has the card."""

import os
import runpy
from pathlib import Path
from typing import Any

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from benchmarks.gpu_report.servers import JOB_FOLDER
from benchmarks.gpu_report.stretch import Turn

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
FOLDER = Path(os.environ[JOB_FOLDER])


@plugin_hook(f"{SCHEDULER}.__init__", HookType.BEFORE)
def wait_for_the_card(*args: Any, **kwargs: Any) -> None:
    Turn(FOLDER).wait()


def launch() -> None:
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    launch()
