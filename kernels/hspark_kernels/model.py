"""The acceptance model, which `price` reads and `learn` updates.

A token's log-odds are a prior plus one learned correction for each of its traits. The corrections
are kept by kind of token and by the trait's value: no token id enters them, so neither does text.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The prior log-odds of a copied token are a weighted sum of these.
TERMS = ("bias", "log_run", "log_match", "log_position", "runner_up_agrees", "runner_up_parts")

# Kinds of token. The first five are a greedy request's; two drafters are compared only there.
BLOCK = tl.constexpr(0)  # the drafter's, with no copy on offer
COPY = tl.constexpr(1)  # a copy's, past what the drafter proposed for this text
DISPUTED = tl.constexpr(2)  # added to either, where the other drafter has another token
AGREED = tl.constexpr(4)
SAMPLED = tl.constexpr(6)  # added to BLOCK or COPY

# A token's profile is its kind above five traits of four bits: from the lowest, the drafter's
# confidence, the run, the runner-up's view, the copy's origin, and its place by the cursor.
TRAITS = tl.constexpr(5)
KIND_SHIFT = tl.constexpr(4 * TRAITS.value)
CELLS = tl.constexpr(1024)


class Model(NamedTuple):
    prior: Tensor  # float32 [terms]
    correction: Tensor  # float32 [CELLS]
    evidence: Tensor  # float32 [CELLS]; the curvature of the loss behind each correction
    tally: Tensor  # int64 [CELLS + 1]; scratch for `learn`, and 0 between steps

    @classmethod
    def unlearned(cls, prior: Tensor) -> "Model":
        cells = CELLS.value
        return cls(
            prior, prior.new_zeros(cells), prior.new_zeros(cells), prior.new_zeros(cells + 1).long()
        )


def cell_torch(profile: Tensor, trait: int) -> Tensor:
    return (profile >> KIND_SHIFT.value << 7 | profile >> 4 * trait & 15) + 16 * trait


@triton.jit
def cell(profile: tl.tensor, trait: tl.constexpr) -> tl.tensor:
    return (profile >> KIND_SHIFT << 7 | profile >> 4 * trait & 15) + 16 * trait
