"""Prints what a release of SGLang has moved, of all that we touch. The status is 1 if anything."""

import argparse
from pathlib import Path

from tools.sglang_api import listing
from tools.sglang_api.release import Release
from tools.sglang_api.uses import uses_of_packages


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sglang_api", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds `sglang`; default: installed")
    parser.add_argument("--update", action="store_true", help="first rewrite the list")
    args = parser.parse_args()
    if args.folder and not (args.folder / "sglang").is_dir():
        parser.error(f"{args.folder} has no folder `sglang`")
    release, problems = Release(args.folder), []
    if args.update:
        uses = uses_of_packages(release)
        listing.write(listing.updated(listing.read(), uses, release))
        problems += listing.unlisted(listing.read(), uses)
    problems += listing.moved(listing.read(), release)
    print(*problems, f"{len(problems)} to mend", sep="\n")
    return bool(problems)


raise SystemExit(main())
