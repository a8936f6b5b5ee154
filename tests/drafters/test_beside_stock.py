"""With copying off, each kind of drafter does what it does under SGLang's own algorithm."""

import pytest

from scenarios.pair import FREE_ROWS
from sglang_hspark.options import ALGORITHM, PEER
from support.drafting import drafts_for, live_drafting

pytestmark = pytest.mark.slow
TOKENS = 60
ANY_WINDOW = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}


@pytest.mark.parametrize(
    "kind", ["eagle", "eagle3", "mtp", "multi_layer", "dflash", "dflash2", "gemma"]
)
def test_it_accepts_as_many_tokens(kind, tiny, tmp_path, reference, prompts, request):
    models = request.getfixturevalue("gemma") if kind == "gemma" else tiny
    texts = {f"chat-{at}": reference.encode(prompt) for at, prompt in enumerate(prompts[:4])}
    seen, fixed = {}, {"WHOLE_CHAINS": "1", "WATCH_READS": "0", "HSPARK_POLICY": "dspark"}
    # Stock's worker for Gemma runs only with overlap.
    flags = "--disable-radix-cache", *["--disable-overlap-schedule"] * (kind != "gemma")
    for algorithm, options in {PEER: ANY_WINDOW, ALGORITHM: {"curve": FREE_ROWS, **fixed}}.items():
        with live_drafting(
            tmp_path, models, kind, *flags, algorithm=algorithm, **options
        ) as server:
            seen[algorithm] = drafts_for(server, texts, TOKENS)
    (theirs, their_drafts), (ours, our_drafts) = seen.values()

    assert all(ours[rid]["output_ids"] == theirs[rid]["output_ids"] for rid in texts)
    steps = [
        sum(one["meta_info"]["spec_verify_ct"] for one in own.values()) for own in (ours, theirs)
    ]
    assert steps[0] <= steps[1]
    assert steps[0] < 0.7 * TOKENS * len(texts) or kind.startswith(("dflash", "gemma"))
    # Stock leaves wrong drafts in the KV of a head's later layers. We run those rows again.
    exact = 1 if kind == "multi_layer" else None
    shared = our_drafts.keys() & their_drafts.keys()
    assert len(shared) > steps[1] / 2
    for at in sorted(shared):
        assert our_drafts[at][0][:exact] == their_drafts[at][0][:exact], at
