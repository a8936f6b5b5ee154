"""`sglang.launch_server` for step_prediction.py. Each step that the learner is given goes to the
file STEP_TIMES, with what was expected of it; the curve that expected it goes beside that file."""

import json
import os
import runpy
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

STEP_TIMES = Path(os.environ["STEP_TIMES"])
curves: dict[str, Any] = {}


@plugin_hook("sglang_hspark.cost.learner.Learner.refine", HookType.BEFORE)
def note_steps(learner: Any, window: Any) -> None:
    curves.setdefault("first", learner.curve)
    curves["expected"] = learner.curve
    STEP_TIMES.with_name("curve.json").write_bytes(msgspec.json.encode(learner.curve))
    with STEP_TIMES.open("a") as file:
        for load, ms in window:
            said = {name: float(curve.step_ms(*load)) for name, curve in curves.items()}
            print(json.dumps(load._asdict() | said | {"ms": ms}), file=file)


if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
