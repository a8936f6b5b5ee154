"""HYBRID_SPARK under server flags that change how a step is run. The cost curve is timed."""

import pytest

from support.live import live_tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "flags",
    [
        "--speculative-hspark-max-chain 255 --max-running-requests 1 --disable-radix-cache",
        "--speculative-hspark-max-chain 3 --speculative-dspark-block-size 3",
    ],
)
def test_the_output_is_that_of_transformers(tiny, tmp_path, reference, prompts, flags):
    with live_tiny(tmp_path, tiny, *flags.split()) as server:
        server.assert_exact(reference, prompts, 150)
        server.assert_exact(reference, prompts, 150, "chat", stream=True)
        assert len(server.generate([40], 50, temperature=1, ignore_eos=True)["output_ids"]) == 50
