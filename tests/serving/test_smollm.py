"""The README's launch, on the real small model with its shipped drafter and a timed curve."""

import inspect
import re
import subprocess
import sys

import pytest

from sglang_hspark.cli import demo_tasks
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.policy import relay
from support.examples import EXAMPLES, served_by
from support.live import WAYS_IN, Reference

pytestmark = pytest.mark.slow

PASSAGE = (
    "The harbour town of Velmora wakes long before sunrise. Fishermen haul their nets across "
    "wet cobblestones while bakers slide the first loaves into stone ovens. By seven o'clock a "
    "narrow market has opened beneath the clock tower, where farmers offer plums, goat cheese, "
    "honey and bundles of dried lavender. Children hurry past on bicycles, ringing their bells "
    "at every corner. Around noon, a ferry arrives from the northern islands, carrying mail, "
    "timber and an occasional tourist who has missed the faster train. Most visitors climb to "
    "the ruined fortress, admire its view over three bays, and leave without noticing the small "
    "museum next door. That is a pity, because its single room holds brass telescopes, "
    "hand-drawn charts, a stuffed albatross and letters written by sailors who never came home. "
    "When evening falls, old men gather outside the customs house to play dominoes and argue "
    "about tomorrow's weather. Lamps flicker along the pier, someone tunes a violin in an "
    "upstairs window, and slowly the whole place settles into silence until gulls announce "
    "another day. Nobody there would trade this routine for anything that distant cities could "
    "promise them."
)
COPY = f"```\n{PASSAGE}\n```\n\nWrite out the whole file."
PROMPTS = [
    *demo_tasks.prompts().values(),
    f"```python\n{inspect.getsource(relay)}```\n\nSet LAG to 3, and write out the whole file.",
    "Explain tides to a child, in French.",
    "Is 91 a prime number?",
]


@pytest.fixture(scope="module")
def reference():
    return Reference(SMALL_MODEL)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served_by("launch_server.sh", tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize(("path", "stream"), WAYS_IN)
def test_the_output_is_that_of_transformers(server, reference, path, stream, alone):
    server.assert_exact(reference, PROMPTS, 160, path, stream, alone)


def test_a_copy_of_200_tokens_accepts_more_than_16_a_step(server, reference):
    ids = reference.encode(COPY)
    reply = server.generate(ids, 205)
    copied = reply["output_ids"][5:]
    assert any(ids[at : at + 200] == copied for at in range(len(ids)))
    assert len(set(zip(copied, copied[1:], copied[2:], strict=False))) == 198  # no phrase repeats
    assert reply["meta_info"]["spec_accept_length"] > 16


def test_the_editing_example(server, reference, tmp_path):
    (tmp_path / "town.txt").write_text(PASSAGE[:200] + "\n")
    command = [sys.executable, EXAMPLES / "edit_file.py", tmp_path / "town.txt", "Fix any typos."]
    command += ["--base-url", server.server.url + "/v1"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    prompt = f"```\n{PASSAGE[:200]}\n```\n\nFix any typos. Write out the whole file."
    assert shown.stdout == server.answer(reference, prompt, 164, "chat", stream=False) + "\n"
    tokens, accepted, _ = map(int, re.findall(r"\d+", shown.stderr.splitlines()[-1]))
    assert 20 < accepted < tokens
