"""Lets the target verify chains of uneven length under any drafter's algorithm.

SGLang allows that under DSPARK alone. This goes when a worker can ask for it.
"""

from sglang_hspark.hooks import Hook

_ALGORITHM = "srt.speculative.spec_info.SpeculativeAlgorithm"
HOOKS = [Hook(f"{_ALGORITHM}.supports_ragged_verify", "replace", lambda _: True)]
