"""Has the scheduler treat our worker under EAGLE as it does under DSPARK.

Under EAGLE it would carry the drafter's state from step to step, which we keep ourselves, and would
keep a whole verify width of the context from every request. This goes when those choices are the
worker's. What remains of EAGLE is its prefix cache, whose keys take in each next token.
"""

from typing import Any

from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sglang_hspark.hooks import Hook


def _score_some_rows(metadata: Any, _: type, batch: Any) -> None:
    """SGLang runs the head on chosen rows only in a mode whose rows are of one width."""
    if (rows := getattr(batch.spec_info, "scored_rows", None)) is not None:
        metadata.draft_extend_select_index = rows


HOOKS = [
    Hook(  # we find the masks ourselves, whatever the drafter
        "srt.speculative.spec_sampling_mask.validate_spec_sampling_mask_request",
        "around",
        lambda original, req, _: original(req, SpeculativeAlgorithm.DSPARK),
    ),
    Hook(
        "srt.speculative.eagle_utils.eagle_prepare_for_decode",
        "replace",
        lambda batch: batch.spec_info.prepare_for_decode(batch),
    ),
    Hook("srt.speculative.spec_info.SpeculativeAlgorithm.need_topk", "replace", lambda _: False),
    Hook("srt.speculative.spec_utils.spec_need_hidden_states", "replace", lambda: False),
    Hook("srt.managers.utils.compute_num_reserved_tokens", "replace", lambda: 0),
    Hook(
        "srt.layers.logits_processor.LogitsMetadata.from_forward_batch", "after", _score_some_rows
    ),
]
