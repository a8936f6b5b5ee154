"""Cuts a chain at its first stop, before the request takes it in.

SGLang appends the whole chain and then looks for stops by kind, so a later stop can beat an earlier
one. What lies past the stop is also counted as reasoning, and opens a session's next turn. Its
check is slow too, so we ask it only about the tokens at which a stop is possible. This goes when
SGLang commits a chain a token at a time, and quickly.
"""

import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from hspark_patches.fixes.partial_text import UNFINISHED
from hspark_patches.fixes.token_texts import text_of
from sglang_hspark.hooks import Hook

# An escape, a class, a group that is more than a bracket, a possessive repeat, or one character.
REGEX_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?[^:Paimsu]|[*+?}]\+|.", re.DOTALL)
ANCHORS = "^", "$", r"\A", r"\Z", r"\b", r"\B"
OVERLAP = 8  # tokens that are decoded again, as the text of a token can depend on those before


def _cut_chains(chains: list[list[int]], processor: Any, result: Any, batch: Any) -> None:
    for req, chain in zip(batch.reqs, chains, strict=True):
        if req.finished() or req.is_retracted or (len(chain) == 1 and not req.to_finish):
            continue
        if kept := _tokens_through_stop(req, chain):
            req.to_finish = None  # it has ended by itself before an abort could end it
            req.hspark_cut = len(chain) - kept  # for the patch `checkpoints`
            req.kv.kv_committed_len -= req.hspark_cut
            del chain[kept:]
        elif req.grammar is None:
            req.hspark_no_stop_at = len(req.output_ids) + len(chain)


def _tokens_through_stop(req: Any, chain: list[int]) -> int | None:
    """Asks SGLang's own check, and leaves the request as it was."""
    before, grammar, abort = len(req.output_ids), req.grammar, req.to_finish
    req.grammar = req.to_finish = None  # the grammar has already cut the chain where it ended
    try:
        for count in _possible_stops(req, chain):
            del req.output_ids[before:]
            req.output_ids.extend(chain[:count])
            req.update_finish_state()
            if req.finished():
                return count
        return None
    finally:
        del req.output_ids[before:]
        req.grammar, req.to_finish = grammar, abort
        req.finished_reason = req.finished_len = None


def _possible_stops(req: Any, chain: list[int]) -> Iterable[int]:
    """In rising order, the counts of the chain's tokens after which the request may end."""
    params, tokenizer = req.sampling_params, req.tokenizer
    room = params.max_new_tokens - len(req.output_ids)
    req.output_ids.extend(chain)
    known = chain and 0 <= min(chain) <= max(chain) < (req.vocab_size or math.inf)
    if not known or _text_may_stop(req, chain):
        return range(1, len(chain) + 1)
    ends = {*(params.stop_token_ids or ()), *(req.eos_token_ids or ())}
    if tokenizer is not None:
        ends |= {tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())}
    counts = [chain.index(token) + 1 for token in ends.intersection(chain)]
    return sorted(counts + [max(room, 1)] * (room <= len(chain)))


def _text_may_stop(req: Any, chain: list[int]) -> bool:
    """The text that SGLang would search after each token is a part of the text searched here."""
    params, text = req.sampling_params, req.tail_str(len(chain))
    if any(stop in text for stop in params.stop_strs):
        return True
    if params.stop_regex_strs and not text.isascii():
        # But where that text is cut inside a character, a regex may match the broken end.
        reach = params.stop_regex_max_len + 1
        cut = req.output_ids[-len(chain) - reach * (reach < len(req.output_ids)) :]
        if UNFINISHED in "".join(map(text_of(req.tokenizer), cut)):
            return True
    return any(_unanchored(regex).search(text) for regex in params.stop_regex_strs)


@lru_cache
def _unanchored(regex: str) -> re.Pattern[str]:
    """A pattern that is found in every text that has a part in which `regex` is found."""
    parts = REGEX_PARTS.findall(regex)
    looks_around = any(len(part) > 1 and part[0] not in "\\[" for part in parts)
    try:
        loose = "".join("(?:)" if part in ANCHORS else part for part in parts)
        return re.compile("" if looks_around else loose)
    except (re.error, RecursionError):  # SGLang's check then aborts the request
        return re.compile("")


def _check_last_token(
    original: Callable[[Any, int], None], req: Any, new_accepted_len: int = 1
) -> None:
    """A chain that has been cut can end only at its last token, and any other not at all."""
    if req.to_finish or len(req.output_ids) != getattr(req, "hspark_no_stop_at", None):
        original(req, min(new_accepted_len, 1))


def _tail(original: Callable[[Any, int], str], req: Any, new_accepted_len: int = 1) -> str:
    """For a regex of no longest match, SGLang decodes the whole output anew at every check."""
    ids = req.output_ids
    if req.sampling_params.stop_regex_max_len < len(ids) or not ids:
        return original(req, new_accepted_len)
    count, text = getattr(req, "hspark_decoded", (0, ""))
    count, text = (count, text) if count <= len(ids) else (0, "")
    first = max(count - OVERLAP, 0)
    old, new = (req.tokenizer.decode(ids[first:end].tolist()) for end in (count, len(ids)))
    text = text + new[len(old) :] if new.startswith(old) else original(req, new_accepted_len)
    if not text.endswith(UNFINISHED):
        req.hspark_decoded = len(ids), text
    return text


_REQ = "srt.managers.schedule_batch.Req"
HOOKS = [
    Hook(
        "srt.managers.scheduler_components.batch_result_processor"
        ".SchedulerBatchResultProcessor._resolve_spec_v2_tokens",
        "after",
        _cut_chains,
    ),
    Hook(f"{_REQ}.update_finish_state", "around", _check_last_token),
    Hook(f"{_REQ}.tail_str", "around", _tail),
]
