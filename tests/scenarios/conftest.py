from contextlib import ExitStack

import pytest

from scenarios.pair import FLAGS, FREE_ROWS, Pair, live_hybrid
from support import copier as copier_model
from support.live import Reference, live, together


@pytest.fixture(scope="package")
def copier(tmp_path_factory):
    """A folder with `target` and `drafter`."""
    copier_model.build(folder := tmp_path_factory.mktemp("copier"))
    return folder


@pytest.fixture(scope="package")
def reference(copier):
    return Reference(copier / "target")


@pytest.fixture(scope="package")
def pair(copier, tmp_path_factory):
    # With overlap, plain decoding applies penalties a token late. And it sends an unstreamed reply
    # on every 50 tokens, which leaves in the text the start of a stop string that lies across one.
    plain = live(
        tmp_path_factory.mktemp("plain"),
        copier / "target",
        *FLAGS,
        "--disable-overlap-schedule",
        OMP_NUM_THREADS="1",
        SGLANG_FORCE_STREAM_INTERVAL="1000000",
    )
    flags, options = ("--chunked-prefill-size", 192), {"curve": FREE_ROWS, "WHOLE_CHAINS": "1"}
    hybrid = live_hybrid(tmp_path_factory.mktemp("hybrid"), copier, *flags, **options)
    with ExitStack() as stack:
        yield Pair(*together(stack.enter_context, [plain, hybrid]))


@pytest.fixture
def launch(pair, copier, tmp_path):
    """Starts a further HYBRID_SPARK server for one test, and pairs it with the plain one."""
    with ExitStack() as stack:

        def start(*flags, model=copier, **options):
            server = live_hybrid(tmp_path, model, *flags, **options)
            return Pair(pair.plain, stack.enter_context(server))

        yield start
