"""Under MoE all-to-all or `--moe-dense-tp-size`, a pass's rows are dealt out among the ranks.

Their number must then be a multiple of the ranks', and the all-to-all's buffers are sized for
stock's steps. So chains are verified evenly, at the least width that needs no padding.
"""

from typing import Any

from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.utils.common import ceil_align

from sglang_hspark.attention.choice import ANOTHER_ALGORITHM
from sglang_hspark.errors import LaunchError
from sglang_hspark.kinds import KINDS
from sglang_hspark.options import MAX_CHAIN, options_of
from sglang_hspark.policy.tiers import LEAST_WIDTH


def scattering_flag(server_args: Any) -> str | None:
    cfg = resolving_view(server_args)
    if cfg.moe_a2a_backend != "none":
        return "--moe-a2a-backend"
    return None if cfg.moe_dense_tp_size is None else "--moe-dense-tp-size"


def scattered_width(server_args: Any, gamma: int) -> int:
    options, flag = options_of(server_args), scattering_flag(server_args)
    if (kind := KINDS[options.drafter]).module == "eagle":  # we do not pad its own passes
        raise LaunchError(
            f"{flag} is not supported with {kind.name}", f"drop it, or {ANOTHER_ALGORITHM}"
        )
    width = ceil_align(max(gamma + 1, LEAST_WIDTH), resolving_view(server_args).tp_size)
    if width > options.max_chain + 1:
        raise LaunchError(
            f"{flag} needs {width} rows a request", f"pass {MAX_CHAIN.option} {width - 1}"
        )
    return width
