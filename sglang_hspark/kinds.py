"""The kinds of drafter, by the label that their tokens have in the metrics."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str  # in messages
    module: str  # of `sglang_hspark.drafters`, and of `hspark_patches.integration.drafters`
    algorithm: str  # SGLang's, under which it loads such a drafter


NONE = "none"
KINDS = {
    NONE: Kind("no drafter", "none", "DSPARK"),
    "dspark": Kind("DSpark", "dspark", "DSPARK"),
    "dflash": Kind("DFlash", "dflash", "DFLASH"),
    "eagle": Kind("EAGLE", "eagle", "EAGLE"),
    "eagle3": Kind("EAGLE-3", "eagle", "EAGLE3"),
    "mtp": Kind("MTP", "eagle", "EAGLE"),
}


def label_of(kind: str) -> str:
    """A server with no drafter reports zeros under DSpark's label."""
    return "dspark" if kind == NONE else kind
