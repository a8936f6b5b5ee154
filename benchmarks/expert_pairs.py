"""The expert model's error for every pair of texts: python expert_pairs.py MODEL TEXT..."""

import sys
from pathlib import Path

import numpy as np
from rich.table import Table

from sglang_hspark.cli.common import console, tokenizer_of
from sglang_hspark.experts.model import ExpertModel
from sglang_hspark.experts.overlaps import Overlaps
from sglang_hspark.experts.report import ERRORS_UP_TO, TOKENS
from sglang_hspark.experts.router import Router
from sglang_hspark.experts.routing import count_unique
from sglang_hspark.experts.sample import opening_of, passages_of
from sglang_hspark.experts.synthetic import draw_routing

TEXT_TOKENS = 6144
BATCHES = ([1] * 2, [1] * 8, [8] * 4, [64, 8, 8, 8], [32] * 8)


def error(predicted, measured):
    errors = np.abs(predicted / measured - 1) * 100
    return " / ".join(f"{errors[: TOKENS.index(most) + 1].mean():.1f}" for most in ERRORS_UP_TO)


def print_pairs(title, predict, routings, experts):
    table = Table("Fitted on", *routings, title=title, box=None)
    for name, fitted in routings.items():
        cells = []
        for checked in routings.values():
            one, other = (fitted[::2], fitted[1::2]) if checked is fitted else (fitted, checked)
            cells.append(error(predict(one), count_unique(other, experts, TOKENS)))
        table.add_row(name, *cells)
    console.print(table, "")


def print_pooled(routings, experts):
    """Fitted on every other passage of all the texts, and checked on the rest."""
    overlaps = Overlaps.measure([one for own in routings.values() for one in own[::2]], experts)
    held_out = [one for own in routings.values() for one in own[1::2]]
    model, rng = ExpertModel.fit(overlaps), np.random.default_rng(0)
    measured = count_unique(held_out, experts, TOKENS)
    console.print("All texts, pooled:", error(model.chain(TOKENS), measured))
    drawn = count_unique(draw_routing(overlaps, 8192, rng), experts, TOKENS)
    console.print("Synthetic routing against real:", error(drawn, measured))
    for chains in BATCHES:
        batches = []
        for _ in range(1000):
            requests = zip(rng.permutation(len(held_out)), chains, strict=False)
            rows = [held_out[own][rng.integers(256 - n) :][:n] for own, n in requests]
            batches.append(np.concatenate(rows))
        unique = count_unique(batches, experts, [sum(chains)])[0]
        console.print(f"Batch {chains}: measured {unique:.2f}, IPF {model.batch(chains):.2f}")


def main(name, *files):
    router, tokenizer, routings = Router(name), tokenizer_of(name, "check MODEL"), {}
    for path in map(Path, files):
        passages = passages_of(path.read_text(), str(path), tokenizer, TEXT_TOKENS, 2)
        routings[path.stem] = list(router.route(passages, opening_of(tokenizer)))
    experts = router.experts
    predictors = {
        "IPF": lambda own: ExpertModel.fit(Overlaps.measure(own, experts)).chain(TOKENS),
        "The fitted text's own counts": lambda own: count_unique(own, experts, TOKENS),
    }
    for title, predict in predictors.items():
        print_pairs(f"{title}: mean error in %, 2 to 8 / 2 to 128", predict, routings, experts)
    print_pooled(routings, experts)


if __name__ == "__main__":
    main(*sys.argv[1:])
