"""A broken drafter still gives the right tokens. What shows that its state is right is that it
proposes what it would after a fresh prefill of the same text."""

import json

import pytest

from support.drafters import BUILDERS, LABELS, flags_for
from support.live import CHEAP_ROWS, FEW_GRAPHS, live

pytestmark = pytest.mark.slow
TOKENS, SAMPLED = 120, 40


def drafts_of(server, send):
    """What `send` returns, and the blocks that were drafted for it, by request and position."""
    log = server.folder / "drafts.jsonl"
    log.write_text("")
    replies = send()
    rows = map(json.loads, log.read_text().split("\n")[:-1])
    return replies, {(rid, position): block for rid, position, *block in rows}


def ask(server, texts, tokens):
    """`texts` are ids by request."""
    return server.generate([*texts.values()], tokens, {"rid": [*texts]}, ignore_eos=True)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", BUILDERS)
def test_it_drafts_as_after_a_fresh_prefill(kind, graphs, tiny, tmp_path, reference, prompts):
    flags = "--speculative-algorithm", "HYBRID_SPARK", *flags_for(kind, tiny), *FEW_GRAPHS
    env = {"DRAFTS": "1", "WATCH_READS": "0", "SGLANG_TEST_RETRACT": "1"}
    env |= {"SGLANG_TEST_RETRACT_INTERVAL": "11", "OMP_NUM_THREADS": "1"}
    flags += "--chunked-prefill-size", 96
    with live(tmp_path, tiny / "target", *flags, curve=CHEAP_ROWS, graphs=graphs, **env) as server:
        texts = {f"turn-{at}": reference.encode(prompt) for at, prompt in enumerate(prompts[2:])}
        (tmp_path / "skips").touch()
        with server.steps() as steps:
            replies, drafts = drafts_of(server, lambda: ask(server, texts, TOKENS))
            for rid, reply in zip([*texts], replies, strict=True):
                assert reply["output_ids"] == reference.generate(tuple(texts[rid]), TOKENS)
                texts[rid] = texts[rid] + reply["output_ids"]
            again = {"next": texts["turn-1"] + [40, 41]}
            (later,), more = drafts_of(server, lambda: ask(server, again, 20))
            texts["next"] = again["next"] + later["output_ids"]
        (tmp_path / "skips").unlink()

        assert later["meta_info"]["cached_tokens"] > TOKENS
        assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
        lengths = {length for step in steps for length in step["accept_lengths"]}
        assert min(lengths) == 1
        assert max(lengths) > 16
        served = {
            (rid, at): block
            for (rid, at), block in (drafts | more).items()
            if at < len(texts[rid]) and block[0][0] >= 0
        }
        chosen = [*served][:: -(len(served) // SAMPLED + 1)]
        afresh = {f"{rid}@{at}": texts[rid][:at] for rid, at in chosen}
        salts = {"rid": [*afresh], "cache_salt": [*afresh]}
        _, fresh = drafts_of(server, lambda: server.generate([*afresh.values()], 3, salts))

    for rid, at in chosen:
        (tokens, confidence), wanted = served[rid, at], fresh[f"{rid}@{at}", at]
        some = sum(token >= 0 for token in tokens)
        assert tokens[:some] == wanted[0][:some], (rid, at)
        assert confidence[:some] == pytest.approx(wanted[1][:some], abs=2e-4), (rid, at)
    assert len(chosen) > SAMPLED / 2
    assert set(replies[0]["meta_info"]["hspark_sources"]) == {LABELS[kind], "copy", "target"}
    print([reply["meta_info"]["hspark_sources"] for reply in replies])
