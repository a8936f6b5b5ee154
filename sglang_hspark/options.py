"""Our launch options. Each is a flag and, as `Engine` takes no unknown keyword, a variable too."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.errors import LaunchError

ALGORITHM = "HYBRID_SPARK"
SOURCES_KEY = "hspark_sources"  # in a reply's meta_info
SOURCES = ("dspark", "copy", "target")

DEFAULT_CHAIN = 127
LONGEST_CHAIN = 255


class Flag(NamedTuple):
    name: str
    help: str

    @property
    def option(self) -> str:
        return "--speculative-hspark-" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "HSPARK_" + self.name.upper()

    def read(self, given: Mapping[str, str]) -> str | None:
        return given.get(self.name, os.environ.get(self.variable) or None)


COST_CURVE = Flag("cost_curve", "JSON file of step costs. By default they are timed at start-up.")
MAX_CHAIN = Flag("max_chain", f"Most draft tokens a request and step. Default {DEFAULT_CHAIN}.")
FLAGS = (COST_CURVE, MAX_CHAIN)


class Options(NamedTuple):
    cost_curve: CostCurve | None
    max_chain: int

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> "Options":
        """From the flags that were `given`, by name, else from the environment."""
        path, chain = COST_CURVE.read(given), MAX_CHAIN.read(given) or str(DEFAULT_CHAIN)
        if not (chain.isdecimal() and 2 <= int(chain) <= LONGEST_CHAIN):
            raise LaunchError(
                f"{MAX_CHAIN.option} is {chain!r}", f"give a whole number from 2 to {LONGEST_CHAIN}"
            )
        try:
            return cls(None if path is None else CostCurve.load(path), int(chain))
        except (OSError, ValueError) as error:
            raise LaunchError(
                f"cannot use the cost curve {path} ({error})",
                f"mend it, or drop {COST_CURVE.option} to have one timed at start-up",
            ) from error


def asks_for_hybrid(server_args: Any) -> bool:
    """SGLang's raw record keeps our name; what it resolves to is DSPARK."""
    return (server_args.speculative_algorithm or "").upper() == ALGORITHM


def options_of(server_args: Any) -> Options:
    """The options ride on the record, which SGLang pickles to every process."""
    return server_args._hspark_options
