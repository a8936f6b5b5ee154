"""Fits a copied token's prior to text, by replaying that text with no drafter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from hspark_kernels.common import NO_TOKEN
from hspark_kernels.lookup import Candidates
from hspark_kernels.model import TERMS
from hspark_kernels.price import Prices, copy_terms
from sglang_hspark.cost.curve import ANY_CURVE
from sglang_hspark.errors import InputError
from sglang_hspark.policy.calibration import Calibration, Prior
from sglang_hspark.policy.config import CONFIGS, HSPARK, PolicyConfig
from sglang_hspark.policy.policy import Plan, Policy
from sglang_hspark.replay.files import Text, Trace
from sglang_hspark.replay.reliability import Reliability
from sglang_hspark.replay.replay import ENDED, Totals, shape_for, steps

FITTED_TERMS = {
    "hspark": ("log_run", "runner_up_agrees", "runner_up_parts"),
    "paper": ("log_match", "log_position", "runner_up_agrees"),
}
FEWEST_OUTCOMES = 20  # of accepted copied tokens, and of rejected ones
BATCH, CHAIN = 64, 63


class Examples(NamedTuple):
    terms: NDArray[np.float32]  # [copied tokens, TERMS]
    right: NDArray[np.bool_]


class _Copier(Policy):
    """Has every copy verified to its end, so that no estimate shapes the examples."""

    candidates: Candidates

    def plan(self, pool_indices: Sequence[int], tier: int | None = None) -> Plan:
        return super().plan(pool_indices, self.shape.row_cap)

    def _price(self, candidates: Candidates, confidence: Tensor, greedy: Tensor) -> Prices:
        self.candidates = candidates
        survival = (candidates.tokens != NO_TOKEN.value).float()
        survival[:, 1:] = 0
        return Prices(survival, torch.zeros_like(survival, dtype=torch.int32))


def _undrafted(texts: Sequence[Text]) -> list[Trace]:
    return [
        Trace(
            prompt_ids=prompt,
            output_ids=output,
            draft_ids=[[0]] * len(output),
            draft_confidence=[[0.0]] * len(output),
        )
        for prompt, output in texts
    ]


def examples_in(texts: Sequence[Text], config: PolicyConfig) -> Examples:
    """Every copied token that a target would test, as `config` looks them up."""
    traces = _undrafted(texts)
    shape = shape_for(traces, min(BATCH, len(traces)), min(CHAIN, config.chain))
    config = config._replace(ideas=config.ideas & {"cursor"})
    policy = _Copier(shape, ANY_CURVE, torch.device("cpu"), config)
    position = torch.arange(shape.chain)
    terms, right = [torch.empty(0, len(TERMS))], [torch.empty(0, dtype=torch.bool)]
    for _, proposal, acceptance, *_ in steps(policy, traces):
        found, tokens, target_tokens = (
            policy.candidates,
            proposal.chains.tokens,
            acceptance.tokens[:, :-1],
        )
        tested = (position < acceptance.length[:, None]) & (tokens >= 0) & (target_tokens != ENDED)
        each = copy_terms(found.match[:, :1], found.seconded[:, :1], position)
        terms.append(torch.stack(torch.broadcast_tensors(*each), dim=-1)[tested])
        right.append((tokens == target_tokens)[tested])
    return Examples(torch.cat(terms).numpy(), torch.cat(right).numpy())


def fit(texts: Sequence[Text], policy: str) -> Prior:
    examples, names = examples_in(texts, CONFIGS[policy]), FITTED_TERMS[policy]
    accepted, rejected = int(examples.right.sum()), int((~examples.right).sum())
    if min(accepted, rejected) < FEWEST_OUTCOMES:
        raise InputError(
            f"too little text to fit on: copies give {accepted} right tokens and {rejected} wrong "
            f"ones, and {FEWEST_OUTCOMES} of each are needed"
        )
    columns = examples.terms[:, [TERMS.index(name) for name in names]].astype(np.float64)
    model = LogisticRegression(tol=1e-8, max_iter=1000).fit(columns, examples.right)
    weights = zip(("bias", *names), (*model.intercept_, *model.coef_[0]), strict=True)
    return Prior(**{name: round(float(weight), 3) for name, weight in weights})


class Report(NamedTuple):
    """Of our estimates for a text's copied tokens."""

    prior: Reliability  # from the calibration alone
    served: Reliability  # as a fresh server would give them, which learns as it goes


def report_on(texts: Sequence[Text], calibration: Calibration) -> Report:
    examples, traces, totals = examples_in(texts, HSPARK), _undrafted(texts), Totals()
    odds = examples.terms @ np.array([getattr(calibration.hspark, term) for term in TERMS])
    shape = shape_for(traces, min(BATCH, len(traces)), CHAIN)
    for step in steps(Policy(shape, ANY_CURVE, torch.device("cpu"), HSPARK, calibration), traces):
        totals.add(step)
    return Report(Reliability().add(expit(odds), examples.right), totals.copies)
