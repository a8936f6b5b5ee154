"""What the prefix cache is told of a recurrent state, where a request ends inside a chain."""

from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from hspark_patches.fixes import checkpoints, stops

INTERVAL = 64
PROCESSOR = SimpleNamespace(tree_cache=SimpleNamespace(page_size=1, supports_mamba=lambda: True))


def ended(before, accepted, in_grammar, kept):
    """The request and the result of a step, once its chain has been cut."""
    kv = SimpleNamespace(kv_committed_len=before + in_grammar, mamba_ping_pong_track_buffer=None)
    req = SimpleNamespace(kv=kv, finished=lambda: False, is_retracted=False, to_finish=None)
    retained = [[0] * in_grammar] if in_grammar < accepted else None
    result = SimpleNamespace(
        num_correct_drafts_per_req_cpu=[accepted - 1], grammar_retained_tokens=retained
    )
    with patch.object(stops, "_tokens_through_stop", lambda *_: kept):
        stops._cut_chains([[0] * in_grammar], PROCESSOR, result, SimpleNamespace(reqs=[req]))
    req.seqlen = before + kept + 1
    return req, result


@pytest.mark.parametrize(("in_grammar", "kept"), [(16, 16), (16, 3), (9, 9), (9, 1), (1, 1)])
def test_a_checkpoint_is_counted_in_the_step_that_wrote_it(in_grammar, kept):
    for before, accepted in product(range(100, 150), [in_grammar, 16]):
        req, result = ended(before, accepted, in_grammar, kept)
        with patch.object(checkpoints, "mamba_track_grid", lambda _: INTERVAL):
            told = checkpoints._checkpoint_of_step(None, PROCESSOR, req, None, result, 0)
        assert told == ((True, 128) if before < 128 <= before + accepted else (False, 0))


@pytest.mark.parametrize(("kept", "is_cached"), [(16, True), (15, False)])
def test_the_last_state_is_cached_only_if_every_row_was_kept(kept, is_cached):
    req, result = ended(100, 16, 16, kept)
    assert checkpoints._may_cache(lambda *_: True, PROCESSOR, req, result, 0) == is_cached
