"""The list, and where it differs from our source or from a release of SGLang."""

from collections.abc import Iterator
from configparser import ConfigParser

from tools.sglang_api.release import Release
from tools.sglang_api.uses import ROOT, Uses

FILE = ROOT / "patches/sglang-api.ini"
BY_PATH = "imports", "hooks", "inherited"
OWNED, FOREIGN = "attributes", "attributes that are not SGLang's"
HEADER = """\
# All that we touch in SGLang, with the parameters of each function. An optional one ends in `=`.
#
#   imports     names that we import, or read from an imported module
#   hooks       functions that a patch wraps or replaces
#   inherited   what our subclasses override, assign, or read though it is private
#   attributes  any other that we assign, or read though it is private, under the class that owns it
#
# `python -m tools.sglang_api --update` writes the first three sections and all parameters.
# Add an attribute by hand: under its owner, or in the last section.

"""

Listing = dict[str, dict[str, str]]  # by section: each name with its parameters


def read() -> Listing:
    parser = ConfigParser(allow_no_value=True, delimiters=":", interpolation=None)
    parser.optionxform = str
    parser.read_string(FILE.read_text())
    return {name: {k: v or "" for k, v in parser[name].items()} for name in parser.sections()}


def write(listing: Listing) -> None:
    sections = (
        f"[{section}]\n" + "".join(f"{k}: {v}\n" if v else f"{k}\n" for k, v in sorted(own.items()))
        for section, own in listing.items()
    )
    FILE.write_text(HEADER + "\n".join(sections))


def updated(listing: Listing, uses: Uses, release: Release) -> Listing:
    paths = {section: getattr(uses, section) for section in BY_PATH} | {OWNED: listing[OWNED]}
    signed = {
        section: {path: release.signature(path) or "" for path in own}
        for section, own in paths.items()
    }
    return signed | {FOREIGN: listing[FOREIGN]}


def unlisted(listing: Listing, uses: Uses) -> Iterator[str]:
    """What the source uses and the list lacks, and the other way round."""
    names = {path.rpartition(".")[2] for path in (*listing[OWNED], *listing[FOREIGN])}
    pairs = {section: (getattr(uses, section), set(listing[section])) for section in BY_PATH}
    for section, (used, listed) in (pairs | {OWNED: (uses.attributes, names)}).items():
        yield from (f"{section}: {name} is not listed" for name in sorted(used - listed))
        yield from (f"{section}: {name} is no longer used" for name in sorted(listed - used))


def moved(listing: Listing, release: Release) -> Iterator[str]:
    """What the `release` lacks, or has with other parameters."""
    for section in (*BY_PATH, OWNED):
        for path, was in listing[section].items():
            if (now := release.signature(path)) is None:
                homes = release.homes_of(path.rpartition(".")[2]) if section != OWNED else []
                yield f"{section}: {path} is gone" + "".join(
                    f"\n  see {home}" for home in homes[:3]
                )
            elif now != was:
                yield f"{section}: {path} has changed\n  was {was}\n  now {now}"
