"""HYBRID_SPARK under server flags that change how a step is run. The cost curve is timed."""

import pytest

from support.live import live_tiny, together

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "flags",
    [
        "--disable-overlap-schedule --disable-radix-cache",
        "--tp-size 2",
        "--dp-size 2",
        "--page-size 16",
        "--speculative-hspark-max-chain 255 --max-running-requests 1",
        "--speculative-hspark-max-chain 3 --speculative-dspark-block-size 3",
    ],
)
def test_the_output_is_that_of_transformers(tiny, tmp_path, reference, prompts, flags):
    with live_tiny(tmp_path, tiny, *flags.split()) as server:
        server.assert_exact(reference, prompts, 150)
        server.assert_exact(reference, prompts, 150, "chat", stream=True)
        assert len(server.generate([40], 50, temperature=1, ignore_eos=True)["output_ids"]) == 50


def test_requests_survive_retraction_from_a_small_pool(tiny, tmp_path, reference):
    flags = "--max-total-tokens", 900, "--schedule-conservativeness", 0.1
    with live_tiny(tmp_path, tiny, *flags) as server:
        replies = together(lambda token: server.generate([token], 500), range(40, 46))
        for token, reply in enumerate(replies, start=40):
            assert reply["output_ids"] == reference.generate((token,), 500)
            assert sum(reply["meta_info"]["hspark_sources"].values()) == 500
        # One request may still fill the whole pool.
        assert server.generate([40], 890)["output_ids"] == reference.generate((40,), 890)
    assert "Retract" in (tmp_path / "server.log").read_text()
