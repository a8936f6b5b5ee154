"""Deals rows out among ranks, and gathers them, without two operators that have no CPU kernel.

SGLang's own CPU engine passes them by in the same way. This goes when that asks the platform.
"""

from sglang_hspark.hooks import Hook

_GROUP = "srt.distributed.parallel_state.GroupCoordinator"
HOOKS = [
    Hook(
        f"{_GROUP}.reduce_scatter_tensor",
        "replace",
        lambda group, output, input: group._reduce_scatter_tensor(output, input),
    ),
    Hook(
        f"{_GROUP}.all_gather_into_tensor",
        "replace",
        lambda group, output, input: group._all_gather_into_tensor(output, input),
    ),
]
