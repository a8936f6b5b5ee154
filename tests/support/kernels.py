"""Inputs for the kernels, and a way to run one beside its twin."""

import torch
from torch.utils._pytree import tree_map_only

from hspark_kernels.common import History
from hspark_kernels.lookup import lookup_torch
from hspark_kernels.price import price_torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WEIGHTS = torch.tensor([-1.6, 1.3])


def both(kernel, twin, *args, **tolerance):
    """The twin's result, once the kernel's is seen to equal it. Each gets its own inputs, and
    must leave them alike."""
    ours = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE, copy=True), args)
    got = tree_map_only(torch.Tensor, torch.Tensor.cpu, (kernel(*ours), ours))
    wanted = twin(*args), args
    torch.testing.assert_close(got, wanted, equal_nan=True, **{"atol": 0, "rtol": 0, **tolerance})
    return wanted[0]


def history_of(texts, cursors=None, limits=None, spare=600):
    """The texts in reversed pool rows, after an unused one. Past each text lies the text again,
    as an earlier owner of the row might have left it."""
    capacity = max(map(len, texts)) + spare
    rows = torch.arange(len(texts), 0, -1)
    history = History(
        torch.zeros(len(texts) + 1, capacity, dtype=torch.int32),
        *(torch.zeros(len(texts) + 1, dtype=torch.int32) for _ in range(3)),
    )
    for i, (row, text) in enumerate(zip(rows, texts, strict=True)):
        history.tokens[row] = torch.tensor(text * (capacity // len(text) + 1))[:capacity]
        history.length[row] = len(text)
        history.limit[row] = limits[i] if limits else capacity
        history.cursor[row] = cursors[i] if cursors else 0
    return history, rows


def random_step(seed, batch, gamma, chain):
    """Candidates over a small alphabet, so that the drafters often agree and often differ."""
    torch.manual_seed(seed)
    texts = [torch.randint(4, (int(n),)).tolist() for n in torch.randint(1, 60, (batch,))]
    limits = [len(text) + int(torch.randint(3 * chain, ())) for text in texts]
    history, rows = history_of(texts, limits=limits)
    candidates = lookup_torch(history, rows, torch.randint(5, (batch, gamma)), chain, 60)
    confidence, greedy = torch.rand(batch, gamma), torch.rand(batch) < 0.5
    return candidates, confidence, greedy, price_torch(candidates, confidence, greedy, WEIGHTS)
