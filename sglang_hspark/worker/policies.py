"""The policy that the launch options ask for, and what it is told of each new request."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_model, get_serving
from sglang.srt.utils.hf_transformers_utils import get_tokenizer

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.options import RECORD, Options, options_of
from sglang_hspark.policy.policy import Policy, Shape
from sglang_hspark.wishes import Wishes
from sglang_hspark.worker.recorder import Recorder
from sglang_hspark.worker.reserve import token_limit
from sglang_hspark.worker.undrafted import is_undrafted


def drafts_greedily(options: Options) -> bool:
    """Whether DSpark takes its likeliest tokens for sampled requests too. They are then tested
    as copies are, and the policy may treat every request as greedy. A seed leaves one right
    token a row, so it is with seeds."""
    seeded = get_exec().deterministic.enable_deterministic_inference
    return options.setting.drafts_greedily or seeded


def _tokenizer() -> Any:
    """One of our own, as it runs on another thread. None if the server has none, or one that is
    not built on the `tokenizers` library."""
    serving, model = get_serving(), get_model()
    if serving.skip_tokenizer_init:
        return None
    tokenizer = get_tokenizer(
        serving.tokenizer_path, trust_remote_code=model.trust_remote_code, revision=model.revision
    )
    return getattr(tokenizer, "backend_tokenizer", None)


def build_policy(server_args: Any, shape: Shape, curve: CostCurve, device: torch.device) -> Policy:
    options = options_of(server_args)
    if options.policy == RECORD:
        return Recorder(shape, curve, device)
    tokenizer = _tokenizer() if "respelling" in options.setting.ideas else None
    setting = options.setting
    setting = setting._replace(max_step_ms=options.max_step_ms or setting.max_step_ms)
    return Policy(shape, curve, device, setting, options.calibration, tokenizer)


def admit(policy: Policy, req: Any, anchor: torch.Tensor) -> None:
    """`req` has just been prefilled, and `anchor` is the token that this gave."""
    wishes = Wishes.of(req.sampling_params.custom_params)
    if is_undrafted(req):
        wishes = Wishes(speculation=False)
    policy.admit(req.kv.req_pool_idx, req.get_fill_ids(), anchor, token_limit(req), wishes)
    if isinstance(policy, Recorder):
        policy.record_for(req)
