"""Requests as every server gets them: the same token ids and the same limits."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sglang_hspark.replay.requests import Place, Request

SAMPLES = [Path(__file__).parent / "samples" / f"{name}.jsonl" for name in ("editing", "chat")]
USUAL_LIMIT = 1024  # tokens


class Job(NamedTuple):
    place: Place
    prompt_ids: list[int]
    sampling: dict[str, Any]
    twins: int = 0  # that came before it in the run

    def capped(self, tokens: int | None) -> "Job":
        if tokens is None or tokens >= self.sampling["max_new_tokens"]:
            return self
        return self._replace(sampling=self.sampling | {"max_new_tokens": tokens})


class Answer(NamedTuple):
    ids: list[int]
    steps: int
    first_token: float  # seconds
    last_token: float
    at_stop: bool  # it ended at a stop string
    cached_tokens: int = 0  # of its prompt


class Workload(NamedTuple):
    name: str
    jobs: list[Job]  # the file's first requests
    available: int  # in the file
    sizes: dict[int, int]  # the requests of a run, by concurrency

    def run_at(self, concurrency: int) -> list[Job]:
        """A file that is too short starts again."""
        places = (divmod(at, len(self.jobs)) for at in range(self.sizes[concurrency]))
        return [self.jobs[at]._replace(twins=twins) for twins, at in places]


def names_of(paths: Sequence[Path]) -> list[str]:
    """Short, unless two would be alike."""
    short = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    return short if len(set(short)) == len(short) else list(map(str, paths))


def jobs_of(
    requests: dict[Place, Request], count: int, tokenizer: Any, cap: int | None, temperature: float
) -> list[Job]:
    jobs = []
    for place, request in islice(requests.items(), count):
        sampling = request.sampling(cap or USUAL_LIMIT) | {"temperature": temperature}
        if request.prediction:
            sampling["custom_params"] = {"prediction": request.prediction}
        jobs.append(Job(place, request.prompt_ids(tokenizer, place), sampling).capped(cap))
    return jobs
