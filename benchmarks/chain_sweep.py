"""The server with no tuning, beside fixed chain limits, plain decoding and DSPARK.

    python benchmarks/chain_sweep.py --dtype float32

It is `hspark bench` with those columns, and takes that command's flags. Each server starts with an
empty cache, and so measures its own cost curve.
"""

import argparse
import os
from tempfile import TemporaryDirectory

from sglang_hspark.cli.main import main
from sglang_hspark.cost.cache import FOLDER_VARIABLE
from sglang_hspark.options import MAX_CHAIN

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--chains", nargs="*", type=int, default=[7, 31, 127])
parser.add_argument("--peers", nargs="*", default=["plain", "dspark"])
args, flags = parser.parse_known_args()

limited = [f"chains of {chain}=hspark {MAX_CHAIN.option} {chain}" for chain in args.chains]
with TemporaryDirectory() as os.environ[FOLDER_VARIABLE]:
    main(["bench", "--columns", *args.peers, "hspark", *limited, *flags])
