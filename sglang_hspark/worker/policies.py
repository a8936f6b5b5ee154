"""The policy that the launch options ask for, and what it is told of each new request."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_model, get_serving
from sglang.srt.utils.hf_transformers_utils import get_tokenizer

from sglang_hspark.cost.curve import ANY_CURVE
from sglang_hspark.options import RECORD, Options
from sglang_hspark.policy.policy import Policy, Shape
from sglang_hspark.request_options import RequestOptions
from sglang_hspark.worker.features.undrafted import is_undrafted
from sglang_hspark.worker.recorder import Recorder
from sglang_hspark.worker.reserve import token_limit


def drafts_greedily(options: Options) -> bool:
    """Whether the drafter takes its likeliest tokens for sampled requests too. They are then tested
    as copies are, and the policy may treat every request as greedy. A seed leaves one right
    token a row, so it is with seeds."""
    seeded = get_exec().deterministic.enable_deterministic_inference
    return options.config.drafts_greedily or seeded or envs.SGLANG_DSPARK_USE_GREEDY_DRAFT.get()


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


def build_policy(options: Options, shape: Shape, device: torch.device) -> Policy:
    """Its curve is set at the end of start-up, when steps can be timed."""
    if options.policy == RECORD:
        return Recorder(shape, ANY_CURVE, device)
    tokenizer = _tokenizer() if "respelling" in options.config.ideas else None
    return Policy(shape, ANY_CURVE, device, options.config, options.calibration, tokenizer)


def admit(policy: Policy, req: Any, tokens: Sequence[int], anchor: torch.Tensor) -> None:
    """`req` has had its `tokens` prefilled, and `anchor` is the token that this gave."""
    options = RequestOptions.of(req.sampling_params.custom_params)
    if is_undrafted(req):
        options = RequestOptions(speculation=False)
    policy.admit(req.kv.req_pool_idx, tokens, anchor, token_limit(req), options)
    if isinstance(policy, Recorder):
        policy.record_for(req)
