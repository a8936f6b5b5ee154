"""A client's prediction of the output: read from a request, and compared with what came."""

from collections.abc import Sequence
from itertools import compress, count
from typing import Any, Literal

import msgspec

from sglang_hspark.request_options import LONGEST_PREDICTION

LONGEST_TEXT = 32 * LONGEST_PREDICTION  # characters; more is refused without being tokenised
PHRASE = 4  # tokens in a row that count as a prediction come true, and not as chance


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Content(msgspec.Struct):
    """OpenAI's form."""

    content: str | list[_Part]
    type: Literal["content"] = "content"


def prediction_ids(given: Any, tokenizer: Any, vocab: int) -> list[int]:
    """From text, token ids or OpenAI's object. Raises a ValueError that names the field."""
    try:
        ids = _ids(msgspec.convert(given, str | list[int] | _Content), tokenizer)
        if len(ids) > LONGEST_PREDICTION:
            raise ValueError(f"it has {len(ids)} tokens, and the limit is {LONGEST_PREDICTION}")
        if ids and not 0 <= min(ids) <= max(ids) < vocab:
            raise ValueError(f"its token ids must be from 0 to {vocab - 1}")
    except ValueError as error:
        raise ValueError(f"Invalid prediction: {error}.") from error
    return ids


def _ids(given: str | list[int] | _Content, tokenizer: Any) -> list[int]:
    if isinstance(given, list):
        return given
    text = given if isinstance(given, str) else given.content
    text = text if isinstance(text, str) else "".join(part.text for part in text)
    if tokenizer is None:
        raise ValueError("this server has no tokenizer, so give token ids")
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"it is longer than the limit of {LONGEST_PREDICTION} tokens")
    text.encode()  # a lone surrogate would fail inside the tokenizer
    return tokenizer.encode(text, add_special_tokens=False)


def prediction_usage(prediction: Sequence[int], output: Sequence[int]) -> dict[str, int]:
    """As OpenAI has them: the prediction's tokens that appeared in the output, and the rest."""
    size = min(PHRASE, len(prediction))
    phrases, written = (
        zip(*(tokens[skip:] for skip in range(size)), strict=False)
        for tokens in (prediction, output)
    )
    accepted = end = 0
    for at in compress(count(), map(set(written).__contains__, phrases)):
        accepted, end = accepted + at + size - max(at, end), at + size
    accepted = min(accepted, len(output))
    return {
        "accepted_prediction_tokens": accepted,
        "rejected_prediction_tokens": len(prediction) - accepted,
    }
