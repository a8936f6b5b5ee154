"""The launch of a model with no drafter."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

from sglang_hspark.hooks import Hook
from sglang_hspark.kinds import NONE
from sglang_hspark.options import ALGORITHM, asks_for_hybrid, options_of

PATCHES = ("integration.drafters.none",)
RUNNING_REQUESTS = 48  # SGLang's default under any speculative algorithm


def resolve(server_args: Any, handle: Callable[[Any], None]) -> int:
    """The block is always empty, so it is as short as can be."""
    declare_resolution(
        server_args,
        ALGORITHM,
        speculative_draft_model_path=None,
        speculative_num_steps=1,
        speculative_eagle_topk=1,
        max_running_requests=resolving_view(server_args).max_running_requests or RUNNING_REQUESTS,
    )
    handle(server_args)
    return 1


def _skip_drafter(original: Callable[[Any], None], server_args: Any) -> None:
    """SGLang would insist on one."""
    if not (asks_for_hybrid(server_args) and options_of(server_args).drafter == NONE):
        original(server_args)


HOOKS = [Hook("srt.arg_groups.speculative_hook._handle_dspark", "around", _skip_drafter)]
