"""Spells a prompt again as a JSON string or as a diff's lines, once its output begins one.

Agents edit through tool calls and diffs, which change the tokens at every line's end. The new
spelling is one more text to copy from, for that request alone.

The tokenizer runs on a thread. Its work is collected at the step by which the cost curve says that
it is done, never by polling, so every tensor-parallel rank and a replay get it at the same step.
"""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SOURCE_TOKENS = 16384  # of a longer prompt, the last so many are respelled
TOKENS_PER_MS = 400  # under half of what a core encodes, so that collecting seldom waits

Ids = NDArray[np.int32]


class Spelling(NamedTuple):
    cues: tuple[str, ...]  # an output token that holds one of these calls for it
    spell: Callable[[str], str]


SPELLINGS = (
    Spelling(('{"', '":'), lambda text: json.dumps(text, ensure_ascii=False)),
    Spelling(("@@", "+++"), lambda text: text.replace("\n", "\n ")),
    Spelling(("@@", "+++"), lambda text: text.replace("\n", "\n-")),
)


class _Job(NamedTuple):
    pool_index: int
    prompt: Ids
    spelling: Spelling


def room_for(context: int) -> int:
    """Tokens that a request's respellings may take. Each is a little longer than its source."""
    return (len(SPELLINGS) + 1) * min(context, SOURCE_TOKENS)


class Respeller:
    def __init__(self, tokenizer: "Tokenizer", pool: int, vocab: int) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        # Sets of spellings are bit masks. A vocabulary writes the cues' characters as they are.
        self._cued = np.zeros(vocab, np.uint8)
        pieces = tokenizer.get_vocab().items()
        for bit, spelling in enumerate(SPELLINGS):
            for cue in spelling.cues:
                self._cued[[id for piece, id in pieces if cue in piece and id < vocab]] |= 1 << bit
        self._asked = np.zeros(pool, np.uint8)
        self._prompts: dict[int, Ids] = {}
        self._waiting: list[_Job] = []
        self._under_way: list[tuple[_Job, Future[Ids]]] = []
        self._ms_to_go = 0.0
        self._thread = ThreadPoolExecutor(1, "hspark-respelling")

    def reset(self) -> None:
        self._waiting, self._under_way, self._ms_to_go = [], [], 0.0

    def admit(self, pool_index: int, prompt: Ids) -> None:
        self._prompts[pool_index], self._asked[pool_index] = prompt[-SOURCE_TOKENS:].copy(), 0

    def notice(self, pool_indices: NDArray[np.int64], tokens: NDArray[np.int64]) -> None:
        """`tokens` [requests, any] were written by the model, and not within a long copy."""
        if not np.count_nonzero(cues := self._cued.take(tokens, mode="clip")):
            return
        cued = np.bitwise_or.reduce(cues, axis=1)
        fresh = cued & ~self._asked[pool_indices]
        self._asked[pool_indices] |= cued
        for at in np.flatnonzero(fresh):
            pool_index = int(pool_indices[at])
            wanted = (one for bit, one in enumerate(SPELLINGS) if fresh[at] >> bit & 1)
            self._waiting += (
                _Job(pool_index, self._prompts[pool_index], spelling) for spelling in wanted
            )

    def advance(self, step_ms: float) -> list[tuple[int, Ids]]:
        """Once a step, before it runs: the respellings that are due, each with its pool index."""
        due: list[tuple[int, Ids]] = []
        if self._ms_to_go <= 0:
            due = [
                (job.pool_index, ids.result()) for job, ids in self._under_way if self._stands(job)
            ]
            self._under_way, self._ms_to_go = [], 0.0
            self._waiting = list(filter(self._stands, self._waiting))
            while self._waiting and self._ms_to_go < step_ms:
                job = self._waiting.pop(0)
                self._under_way.append((job, self._thread.submit(self._respell, job)))
                self._ms_to_go += len(job.prompt) / TOKENS_PER_MS
        self._ms_to_go -= step_ms
        return due

    def _stands(self, job: _Job) -> bool:
        """False once the index has another owner, who must not get this one's text."""
        return self._prompts[job.pool_index] is job.prompt

    def _respell(self, job: _Job) -> Ids:
        """The tokenizer's batch calls are those that let other threads run."""
        [text] = self._tokenizer.decode_batch([job.prompt[job.prompt >= 0].tolist()])
        spelled = [job.spelling.spell(text)]
        [encoding] = self._tokenizer.encode_batch_fast(spelled, add_special_tokens=False)
        return np.array(encoding.ids, np.int32)
