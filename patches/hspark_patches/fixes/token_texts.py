"""The text of single tokens, decoded once a process, for the patches that need it."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from hspark_patches.fixes.partial_text import UNFINISHED


@cache
def text_of(tokenizer: Any) -> Callable[[int], str]:
    return cache(lambda token: tokenizer.decode([token]))


def split_by_token(tokenizer: Any, ids: Sequence[int], text: str) -> list[str]:
    """Cuts a chunk's `text` into the part that each of its `ids` added.

    A token adds nothing if the detokenizer left it out, or if it only starts a character.
    """
    tokens = list(map(text_of(tokenizer), ids)) or [""]
    if "".join(tokens) == text:
        return tokens
    ends, torn = [0], 0  # `torn` counts the last tokens whose text is still to be found
    for token in tokens:
        whole = token.strip(UNFINISHED)
        start = text.find(whole, ends[-1]) if whole else -1
        if start >= 0:
            _share_out(ends, torn, start)
            torn = 0
        torn += token.endswith(UNFINISHED) or start < 0
        ends.append(ends[-1] if start < 0 else start + len(whole))
    _share_out(ends, torn or 1, len(text))
    return [text[start:end] for start, end in pairwise(ends)]


def _share_out(ends: list[int], tokens: int, end: int) -> None:
    """The last `tokens` get the text up to `end`: a character each, and the first the rest."""
    for back in range(1, tokens + 1):
        ends[-back] = max(end + 1 - back, ends[-back])
