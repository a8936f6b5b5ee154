"""Inputs for the kernels, and a way to run one beside its twin."""

import torch

from hspark_kernels.common import History
from hspark_kernels.compare import compared
from hspark_kernels.lookup import Search, lookup_torch
from hspark_kernels.model import Model
from hspark_kernels.price import price_torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDING = {"atol": 1e-6, "rtol": 1e-4}  # for floats; integers are always exact


def both(kernel, twin, *args, **tolerance):
    return compared(kernel, twin, *args, device=DEVICE, **tolerance)


def history_of(texts, cursors=None, limits=None, spare=600, starts=None, prompts=None):
    """The texts in reversed pool rows, after an unused one, each from its position in `starts`.
    Around each text lies the text again, as an earlier owner of the row might have left it."""
    starts = starts or [0] * len(texts)
    room, capacity = 3 - min(starts), max(map(len, texts)) + spare
    rows = torch.arange(len(texts), 0, -1)
    history = History.empty(len(texts) + 1, room, capacity, torch.device("cpu"))
    for i, (row, text, start) in enumerate(zip(rows, texts, starts, strict=True)):
        history.table[row] = torch.tensor(text)[(torch.arange(-room, capacity) - start) % len(text)]
        history.start[row], history.length[row] = start, start + len(text)
        history.prompt[row] = prompts[i] if prompts else 0
        history.limit[row] = limits[i] if limits else capacity
        history.cursor[row] = cursors[i] if cursors else 0
    return history, rows


def random_model():
    model = Model.unlearned(torch.tensor([-1.0, 0.9, 0.2, 0.1, 0.6, -1.2]))
    model.correction.normal_(0, 0.3)
    model.evidence.uniform_(0, 300)
    return model


def random_step(seed, batch, gamma, chain):
    """Candidates over a small alphabet, so that the drafters often agree and often differ."""
    torch.manual_seed(seed)
    texts = [torch.randint(4, (int(n),)).tolist() for n in torch.randint(1, 60, (batch,))]
    limits = [len(text) + int(torch.randint(3 * chain, ())) for text in texts]
    cursors = [int(torch.randint(len(text), ())) for text in texts]
    history, rows = history_of(texts, cursors, limits, prompts=cursors[::-1])
    candidates = lookup_torch(history, rows, torch.randint(5, (batch, gamma)), chain, 60, Search())
    confidence, greedy = torch.rand(batch, gamma), torch.rand(batch) < 0.5
    prices = price_torch(candidates, confidence, greedy, random_model(), True)
    return candidates, confidence, greedy, prices
