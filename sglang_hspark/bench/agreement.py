"""Whether greedy answers agree, and if not, whether rounding explains it."""

from itertools import zip_longest
from typing import Any

import msgspec

from sglang_hspark.bench.results import Difference
from sglang_hspark.bench.workloads import Answer, Job
from sglang_hspark.server import Server

# The widest logprob gap that is a near tie. A leading logit often lies between 16 and 64, where
# bfloat16 steps by 1/8 or 1/4, and two ways to add up a layer can be a couple of steps apart.
NEAR_TIE = 0.5
NEAR_TIE_IN_FLOAT32 = 1e-3


def near_tie_in(dtype: str) -> float:
    return NEAR_TIE_IN_FLOAT32 if dtype in ("float32", "float") else NEAR_TIE


class Agreement(msgspec.Struct):
    """Holds each request's first answer, from whichever column gave it, for all later ones."""

    first: dict[str, Answer] = {}  # by the request's place
    near_tie: float = NEAR_TIE_IN_FLOAT32

    def allow_for(self, dtype: str) -> None:
        """The rounding of every server so far may be in a comparison."""
        self.near_tie = max(self.near_tie, near_tie_in(dtype))

    def check(self, server: Server, job: Job, answer: Answer) -> Difference | None:
        first, ids = self.first.setdefault(str(job.place), answer), answer.ids
        # A step's ids may run on past a stop string, though the text does not.
        pairs: Any = zip if first.at_stop and answer.at_stop else zip_longest
        for position, (expected, got) in enumerate(pairs(first.ids, ids)):
            if expected != got:
                gap = None
                if expected is not None and got is not None:
                    gap = _gap(server, job.prompt_ids + ids[:position], [expected, got])
                near_tie = gap is not None and gap <= self.near_tie
                return Difference(str(job.place), position, expected, got, gap, near_tie)
        return None


def _gap(server: Server, context: list[int], tokens: list[int]) -> float:
    """From a prefill, in which no algorithm speculates."""
    reply = server.post(
        "/generate",
        input_ids=context,
        sampling_params={"temperature": 0, "max_new_tokens": 1},
        return_logprob=True,
        token_ids_logprob=tokens,
    )
    (one, *_), (other, *_) = reply.json()["meta_info"]["output_token_ids_logprobs"][0]
    return abs(one - other)
