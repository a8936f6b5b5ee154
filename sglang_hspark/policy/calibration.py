"""The calibration file: what a copied token's chance is taken to be before anything is learned.

It says nothing of a drafter or of a vocabulary, so one file serves any model.
"""

import json
from pathlib import Path
from typing import Annotated

import msgspec

VERSION = 1
SHIPPED = Path(__file__).with_name("calibration.json")

Weight = Annotated[float, msgspec.Meta(ge=-100, le=100)]


class Prior(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The weight of each term in the log-odds."""

    bias: Weight
    log_run: Weight = 0.0
    log_match: Weight = 0.0
    log_position: Weight = 0.0
    runner_up_agrees: Weight = 0.0
    runner_up_parts: Weight = 0.0


class Calibration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    hspark: Prior
    paper: Prior
    fitted_on: str = ""

    @classmethod
    def load(cls, path: str | Path = SHIPPED) -> "Calibration":
        """Raises OSError, or a ValueError that names the field at fault."""
        fields = json.loads(Path(path).expanduser().read_bytes())
        if isinstance(fields, dict) and fields.get("version", VERSION) != VERSION:
            raise ValueError(f"its version is {fields['version']!r}; this release reads {VERSION}")
        return msgspec.convert(fields, cls)

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
