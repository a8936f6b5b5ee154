"""The experts' part of a curve, for a router of which only the config is known."""

import numpy as np

from sglang_hspark.cost.curve import Experts
from sglang_hspark.experts.model import ExpertModel
from sglang_hspark.experts.overlaps import MOST_TOKENS, Overlaps

# How far two tokens' overlap lies from chance towards 1: at lags 1, 2 and 3, and between requests.
# docs/cost.md says where these are from.
NEIGHBOURS, STRANGERS = (0.32, 0.23, 0.2), 0.12
DENSE = 0.75  # where a token uses more than this share of the experts, any step uses about all


def typical_experts(experts: int, top_k: int) -> Experts | None:
    """With an `ms` of 0, to be fitted."""
    if (chance := top_k / experts) > DENSE:
        return None
    *lags, apart = (chance + (1 - chance) * share for share in (*NEIGHBOURS, STRANGERS))
    model = ExpertModel.fit(Overlaps.given(experts, top_k, lags, apart))
    tokens = np.unique(np.geomspace(1, MOST_TOKENS, 17).round().astype(int))
    alone = model.apart(tokens).round(2)
    together = np.minimum(model.chain(tokens).round(2), alone)
    return Experts(ms=0, tokens=tokens.tolist(), together=together.tolist(), apart=alone.tolist())
