"""What runs with `--append` keep for each other, so that their columns make one comparison."""

import hashlib
from pathlib import Path

import msgspec

from sglang_hspark.bench.agreement import Agreement
from sglang_hspark.bench.results import Results, save
from sglang_hspark.bench.workloads import Workload
from sglang_hspark.errors import InputError


class Appended(msgspec.Struct):
    work: str  # a digest of the model and the requests
    results: Results
    agreement: Agreement

    @classmethod
    def open(cls, path: Path, results: Results, workloads: list[Workload]) -> "Appended":
        """`results` are this run's, and still empty."""
        asked = msgspec.json.encode([results.model, workloads], enc_hook=str)
        work = hashlib.sha256(asked).hexdigest()
        if not path.exists():
            return cls(work, results, Agreement())
        try:
            earlier = msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise InputError(f"cannot append to {path} ({error})") from error
        if earlier.work != work:
            raise InputError(
                f"the runs in {path.parent} had another model or other requests; "
                "give the same options, or another --output"
            )
        return earlier

    def add(self, new: Results, path: Path) -> Results:
        """Stores and returns the results of all runs. A column replaces one of the same name."""
        old = self.results

        def others(reasons: dict[str, str]) -> dict[str, str]:
            return {name: why for name, why in reasons.items() if name not in new.servers}

        self.results = msgspec.structs.replace(
            new,
            servers=old.servers | new.servers,
            side_by_side=new.side_by_side and old.servers.keys() <= new.servers.keys(),
            skipped=others(old.skipped) | new.skipped,
            failed=others(old.failed) | new.failed,
            cells=[cell for cell in old.cells if cell.column not in new.servers],
        )
        for cell in new.cells:
            self.results.keep(cell)
        save(path, self)
        return self.results
