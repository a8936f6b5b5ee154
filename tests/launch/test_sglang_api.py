"""patches/sglang-api.ini lists all that we touch in SGLang, as the installed release has it."""

from textwrap import dedent

import pytest

from tools.sglang_api import listing
from tools.sglang_api.release import Release
from tools.sglang_api.uses import uses_in, uses_of_packages

RELEASE = Release()
WORKER = "from sglang.srt.speculative.base_spec_worker import BaseSpecWorker"


def test_every_use_is_listed_and_nothing_else():
    assert list(listing.unlisted(listing.read(), uses_of_packages(RELEASE))) == []


def test_the_installed_release_has_all_that_is_listed():
    assert list(listing.moved(listing.read(), RELEASE)) == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from sglang.srt.utils import is_npu", "sglang.srt.utils.is_npu"),
        ("from sglang.srt.layers import sampler\nsampler.logger", "sampler.logger"),
        ("from sglang.srt.environ import envs\nenvs.SGLANG_USE_AITER", "Envs.SGLANG_USE_AITER"),
        ("runner._forward_raw()", "_forward_raw"),
        ("getattr(runner, '_forward_raw', None)", "_forward_raw"),
        ("batch.is_prefill_only = True", "is_prefill_only"),
        ("setattr(batch, 'is_prefill_only', True)", "is_prefill_only"),
        (f"{WORKER}\nclass A(BaseSpecWorker):\n def clear_cache_pool(self): 0", "clear_cache_pool"),
    ],
)
def test_a_new_use_is_found(source, name):
    found = listing.unlisted(listing.read(), uses_in([source], RELEASE))
    assert any(line.endswith(f"{name} is not listed") for line in found)


def test_what_a_release_has_moved_is_named(tmp_path):
    modules = {
        "__init__": "from .new import *",
        "new": "def moved(): 0\ndef exported(a): 0",
        "old": """
            class Base:
                def __init__(self): self.kept = 0
            class Runner(Base):
                def run(self, batch, *, eager=False): 0
        """,
    }
    (tmp_path / "sglang").mkdir()
    for name, source in modules.items():
        (tmp_path / "sglang" / f"{name}.py").write_text(dedent(source))
    listed = {
        "imports": {"sglang.old.moved": "()", "sglang.exported": "(a)"},
        "hooks": {"sglang.old.Runner.run": "(self, batch)"},
        "inherited": {},
        "attributes": {"sglang.old.Runner.kept": "", "sglang.old.Runner.renamed": ""},
    }
    assert list(listing.moved(listed, Release(tmp_path))) == [
        "imports: sglang.old.moved is gone\n  see sglang.new",
        "hooks: sglang.old.Runner.run has changed\n"
        "  was (self, batch)\n  now (self, batch, *, eager=)",
        "attributes: sglang.old.Runner.renamed is gone",
    ]
