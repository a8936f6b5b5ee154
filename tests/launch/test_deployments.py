"""What the flags of real deployments resolve to. No model is loaded."""

import pytest
from sglang.srt.arg_groups.overrides import resolving_view

from sglang_hspark.options import options_of
from support.drafters import flags_for
from support.launching import launcher, refusal

ALL_TO_ALL = "--moe-a2a-backend", "deepep"


@pytest.fixture
def launch(tiny):
    resolve = launcher(tiny / "target", drafter=None)
    return lambda kind, *flags: resolve(*flags_for(kind, tiny), *flags)


def test_block_verification_leaves_eagles_drafts_greedy(launch):
    cfg = resolving_view(launch("eagle3", "--speculative-use-block-verification"))
    assert not cfg.speculative_use_block_verification
    assert not cfg.speculative_use_rejection_sampling


@pytest.mark.parametrize(("block", "ranks", "width"), [(8, 4, 8), (5, 4, 8), (5, 2, 6), (5, 1, 5)])
def test_all_to_all_takes_the_least_width_that_the_ranks_divide(launch, block, ranks, width):
    flags = "--speculative-num-draft-tokens", block, "--tp-size", ranks
    assert options_of(launch("dflash", *ALL_TO_ALL, *flags)).widths == (width,)


def test_all_to_all_is_refused_where_some_rows_would_not_divide(launch):
    assert "--moe-a2a-backend is not supported with MTP" in refusal(launch, "mtp", *ALL_TO_ALL)
    flags = "--speculative-num-draft-tokens", 5, "--speculative-hspark-max-chain", 4, "--tp-size", 2
    assert "max-chain 5" in refusal(launch, "dflash", *ALL_TO_ALL, *flags)
