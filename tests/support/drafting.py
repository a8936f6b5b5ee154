"""A broken drafter still gives the right tokens. What shows that its state is right is that it
proposes what it would after a fresh prefill of the same text."""

import json
from typing import NamedTuple

from support.live import CHEAP_ROWS, live_tiny

TOKENS, SAMPLED = 120, 40
CACHED = "next"  # the request that finds an earlier turn in the prefix cache


def live_drafting(folder, models, kind, *flags, algorithm="HYBRID_SPARK", **options):
    """A server that writes down its drafts."""
    options = {"curve": CHEAP_ROWS if algorithm == "HYBRID_SPARK" else None} | options
    return live_tiny(
        folder, models, *flags, algorithm=algorithm, drafter=kind, DRAFTS="1", **options
    )


def drafts_for(server, texts, tokens, **request):
    """The replies to `texts`, which are ids by request, and the blocks by request and position."""
    (log := server.folder / "drafts.jsonl").write_text("")
    replies = server.generate([*texts.values()], tokens, {"rid": [*texts], **request})
    rows = map(json.loads, log.read_text().split("\n")[:-1])
    drafts = {(rid, position): block for rid, position, *block in rows}
    return dict(zip(texts, replies, strict=True)), drafts


class Compared(NamedTuple):
    rid: str
    tokens: list  # as served and after a fresh prefill, as is the next
    confidences: list


def compare_with_fresh_prefills(server, prompts, longest=17):
    """Serves the `prompts` through long copies, rejections, skipped passes and a cached second
    turn. Some step must give `longest` tokens. Returns the replies, and a sample of the blocks."""
    texts = {f"turn-{at}": ids for at, ids in enumerate(prompts)}
    (server.folder / "skips").touch()
    with server.steps() as steps:
        replies, drafts = drafts_for(server, texts, TOKENS, cache_salt=[*texts])
        texts[CACHED] = prompts[1] + replies["turn-1"]["output_ids"] + [40, 41]
        later, more = drafts_for(server, {CACHED: texts[CACHED]}, 20, cache_salt=["turn-1"])
    (server.folder / "skips").unlink()
    assert later[CACHED]["meta_info"]["cached_tokens"] > TOKENS
    assert not any(step["host_reads"] for step in steps)
    lengths = [
        len(reply["meta_info"]["spec_correct_drafts_histogram"]) for reply in replies.values()
    ]
    assert max(lengths) >= longest
    texts = {rid: texts[rid] + reply["output_ids"] for rid, reply in (replies | later).items()}

    served = {
        (rid, at): block
        for (rid, at), block in (drafts | more).items()
        if at < len(texts[rid]) and block[0][0] >= 0
    }
    chosen = [*served][:: -(len(served) // SAMPLED + 1)]
    afresh = {f"{rid}@{at}": texts[rid][:at] for rid, at in chosen}
    _, fresh = drafts_for(server, afresh, 3, cache_salt=[*afresh])
    compared = []
    for rid, at in chosen:
        (tokens, confidences), wanted = served[rid, at], fresh[f"{rid}@{at}", at]
        some = sum(token >= 0 for token in tokens)
        pairs = zip((tokens, confidences), wanted, strict=True)
        compared.append(Compared(rid, *([own[:some] for own in pair] for pair in pairs)))
    assert len(compared) > SAMPLED / 2
    return [*replies.values()], compared
