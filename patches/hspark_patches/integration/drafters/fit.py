"""Refuses a drafter that was made for another model."""

from collections.abc import Iterable
from typing import Any

from sglang_hspark.drafters.known import ANOTHER
from sglang_hspark.errors import LaunchError


def check_fit(
    drafter: str,
    target: Any,
    hidden: int,
    vocab: int | None,
    layers: int | None = None,
    tapped: Iterable[int] | None = None,
) -> None:
    """`target` is the model's config. The rest is what the drafter expects of it, where it says."""
    pairs = {
        "hidden size": (hidden, target.hidden_size),
        "vocabulary size": (vocab, target.vocab_size),
        "layer count": (layers, target.num_hidden_layers),
    }
    for name, (wanted, actual) in pairs.items():
        if wanted not in (None, actual):
            raise LaunchError(
                f"the drafter {drafter} is for a {name} of {wanted}, but the model's is {actual}",
                ANOTHER,
            )
    if (deepest := max(tapped or [0])) >= target.num_hidden_layers:
        raise LaunchError(
            f"the drafter {drafter} reads a layer {deepest}, which is missing", ANOTHER
        )


def check_mask_token(drafter: str, target: Any, token: int) -> None:
    if token >= (getattr(target, "padded_vocab_size", 0) or target.vocab_size):
        raise LaunchError(
            f"the drafter {drafter} has no mask token in the model's vocabulary", ANOTHER
        )
