"""Our launch options. Each is a flag and, as `Engine` takes no unknown keyword, a variable too."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sglang_hspark.cost.curve import CostCurve
from sglang_hspark.errors import LaunchError
from sglang_hspark.kinds import NONE
from sglang_hspark.policy.calibration import Calibration
from sglang_hspark.policy.config import CONFIGS, DSPARK, HSPARK, LONGEST_CHAIN, PAPER, PolicyConfig

ALGORITHM = "HYBRID_SPARK"
PEER = "HYBRID_SPARK_PEER"  # SGLang's own algorithm for the drafter that we would take
SOURCES_KEY, COUNTS_KEY, LABELS_KEY = "hspark_sources", "hspark", "hspark_labels"  # in meta_info

RECORD = "record"  # the policy that `hspark record` serves with
BLOCKS_KEY = "hspark_blocks"  # in its replies' meta_info
POLICIES = {**CONFIGS, RECORD: DSPARK}

Loaded = TypeVar("Loaded")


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

    def load(
        self, given: Mapping[str, str], loader: Callable[[str], Loaded], otherwise: str
    ) -> Loaded | None:
        """The file that the flag names, if it does."""
        path = self.read(given)
        try:
            return None if path is None else loader(path)
        except (OSError, ValueError) as error:
            raise LaunchError(
                f"cannot use the {self.name.replace('_', ' ')} {path} ({error})",
                f"mend it, or drop {self.option} to {otherwise}",
            ) from error


COST_CURVE = Flag("cost_curve", "JSON file of step costs. By default they are timed at start-up.")
MAX_CHAIN = Flag(
    "max_chain",
    f"Most draft tokens a request and step. Default {HSPARK.chain}; {PAPER.chain} for the paper.",
)
POLICY = Flag("policy", "hspark (the default), or a baseline: paper or dspark.")
CALIBRATION = Flag("calibration", "A file from `hspark calibrate`, in place of the shipped one.")
MAX_STEP_MS = Flag("max_step_ms", "Drafts are cut to keep a step within this. inf for no bound.")
SELF_CHECK = Flag("self_check", "on (the default), or off to skip the checks at start-up.")
VERIFICATION = Flag("verification", "auto (the default), or even where chains could be packed.")
FLAGS = (COST_CURVE, MAX_CHAIN, MAX_STEP_MS, POLICY, CALIBRATION, SELF_CHECK, VERIFICATION)


class Options(NamedTuple):
    cost_curve: CostCurve | None
    max_chain: int
    policy: str = "hspark"
    calibration: Calibration | None = None
    max_step_ms: float | None = None  # None for the policy's own bound
    self_check: bool = True
    why_even: str | None = None  # None if chains are packed
    # The launch fills in the rest.
    widths: tuple[int, ...] = ()  # of even verification, in rising order
    drafter: str = NONE  # one of KINDS
    gamma: int = 1  # tokens in its block
    other_backends: tuple[str, ...] = ()  # attention backends that could serve too, the best first

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> "Options":
        """From the flags that were `given`, by name, else from the environment."""
        if (policy := POLICY.read(given) or "hspark") not in POLICIES:
            raise LaunchError(f"{POLICY.option} is {policy!r}", f"give one of {', '.join(CONFIGS)}")
        chain = MAX_CHAIN.read(given) or str(POLICIES[policy].chain)
        if not (chain.isdecimal() and 2 <= int(chain) <= LONGEST_CHAIN):
            raise LaunchError(
                f"{MAX_CHAIN.option} is {chain!r}", f"give a whole number from 2 to {LONGEST_CHAIN}"
            )
        if (self_check := SELF_CHECK.read(given) or "on").lower() not in ("on", "off"):
            raise LaunchError(f"{SELF_CHECK.option} is {self_check!r}", "give on or off")
        if (verification := VERIFICATION.read(given) or "auto") not in ("auto", "even"):
            raise LaunchError(f"{VERIFICATION.option} is {verification!r}", "give auto or even")
        return cls(
            COST_CURVE.load(given, CostCurve.load, "have one timed at start-up"),
            int(chain),
            policy,
            CALIBRATION.load(given, Calibration.load, "use the shipped one"),
            _milliseconds(MAX_STEP_MS, given),
            self_check.lower() == "on",
            f"{VERIFICATION.option} says so" if verification == "even" else None,
        )

    @property
    def config(self) -> PolicyConfig:
        config = POLICIES[self.policy]
        return config._replace(max_step_ms=self.max_step_ms or config.max_step_ms)


def _milliseconds(flag: Flag, given: Mapping[str, str]) -> float | None:
    if (text := flag.read(given)) is None:
        return None
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise LaunchError(f"{flag.option} is {text!r}", "give a number of milliseconds above 0")


def asks_for_hybrid(server_args: Any) -> bool:
    """SGLang's raw record keeps our name; it resolves to the drafter's own algorithm."""
    return (server_args.speculative_algorithm or "").upper() == ALGORITHM


def options_of(server_args: Any) -> Options:
    """The options ride on the record, which SGLang pickles to every process."""
    return server_args._hspark_options
