"""Which patches go into which processes. A patch is a module of this package that lists `HOOKS`."""

import os
from importlib import import_module

from sglang_hspark.errors import LaunchError
from sglang_hspark.hooks import apply

SGLANG_VERSION = "0.5.23"
REINSTALL = (
    f"install the stock release with `pip install --force-reinstall sglang=={SGLANG_VERSION}`"
)
# Runs a CPU's decode steps through SGLang's graph runner, to test what a GPU would run.
RECORDS_GRAPHS = os.environ.get("HSPARK_CPU_GRAPHS") == "1"


def _patches(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}.{name}" for name in names.split())


# In every process of every launch, ours or not. They change nothing unless we are asked for.
LAUNCH = _patches("integration.launch", "flags resolve target_layers worker spawned")
# The same, on the CPU platform.
CPU = _patches("cpu", "launch fp8 kernels ngram weights") + ("cpu.graphs",) * RECORDS_GRAPHS
CPU += _patches("cpu", "collectives hicache pinning")
# The rest are only for HYBRID_SPARK. These are for the scheduler, and some have an HTTP half.
SCHEDULER = (
    *_patches("integration", "attention logits logprobs metrics mrope pools recurrent requests"),
    *_patches("integration", "reserve self_check"),
    *_patches("integration", "disaggregation mixed_chunks"),
    *_patches("fixes", "checkpoints dead_ends partial_text resumption seeds sessions stops"),
    "fixes.qsa_ring",
    "fixes.weight_updates",
)
# Of two hooks on one target, the later one runs first. A request must be checked for its types,
# then be given its `custom_params`, and only then reach `requests`.
HTTP = (
    *SCHEDULER,
    *_patches("fixes", "bodies ollama parsers.streams prompts"),
    *_patches("integration", "prediction steering tokenizer_workers"),
    "fixes.validation",
)

_installed: set[str] = set()


def install(*patches: str) -> None:
    """Once a process."""
    for name in patches:
        if name in _installed:
            continue
        try:
            apply(import_module(f"hspark_patches.{name}").HOOKS)
        except Exception as error:
            raise LaunchError(f"the patch {name!r} failed ({error!r})", REINSTALL) from error
        _installed.add(name)
