"""Curves kept between launches: a file for each model, hardware and setting."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from threading import Timer
from uuid import uuid4

import msgspec

from sglang_hspark.cost.curve import VERSION, CostCurve

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "HSPARK_CACHE_DIR"
SAVE_SECONDS = 2  # from a change of the curve until it is written


class CurveCache:
    def __init__(self, setup: dict[str, str]) -> None:
        """`setup` names all that a step's time depends on."""
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or f"{caches}/sglang-hspark")
        digest = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()
        self.path, self._setup = Path(folder, f"cost-{digest[:16]}.json"), setup
        self._warned = False
        self._timer: Timer | None = None

    def load(self) -> CostCurve | None:
        try:
            curve = CostCurve.load(self.path)
            if (curve.version, curve.measured_on) != (VERSION, self._setup):
                raise ValueError("it is from another release or set-up")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            logger.warning("HYBRID_SPARK: not using the cached %s (%s)", self.path, error)
            return None
        return curve

    def save_soon(self, curve: CostCurve) -> None:
        """On another thread, which writes whatever curve is then the latest. So a busy server
        writes seldom, and one that has gone idle leaves all that it learned."""
        self._latest = curve
        if self._timer is None:
            self._timer = Timer(SAVE_SECONDS, self._save_latest)
            self._timer.daemon = True
            self._timer.start()

    def _save_latest(self) -> None:
        self._timer = None
        self.save(self._latest)

    def save(self, curve: CostCurve) -> bool:
        """Says whether it could. A reader finds the old file or the new one, whole, however many
        servers write it."""
        curve = msgspec.structs.replace(curve, version=VERSION, measured_on=self._setup)
        draft = self.path.with_suffix(f".{uuid4().hex}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(curve)) + b"\n")
            draft.replace(self.path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            if not self._warned:
                logger.warning("HYBRID_SPARK: cannot cache the cost curve (%s)", error)
            self._warned = True
            return False
        return True
