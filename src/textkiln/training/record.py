"""run.json: a run's resolved settings, and an entry for each launch."""

import os
import platform
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from textkiln.config.run import ResolvedRun
from textkiln.files import read_record, write_record
from textkiln.store import RunFolder


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("textkiln", "torch", "transformers", "tokenizers", "numpy"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # run from a source tree
            found[package] = "unknown"
    return found


class LaunchRecord:
    def __init__(self, run: ResolvedRun, **facts: Any) -> None:
        self._run, self._path = run, RunFolder(Path(run.folder)).record
        self._earlier = read_record(self._path)["launches"] if self._path.exists() else []
        self._started = time.time()
        self._entry: dict[str, Any] = {
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
        }
        self.update(**facts, versions=versions(), ending="unknown")

    def update(self, **facts: Any) -> None:
        self._entry |= facts | {"seconds": round(time.time() - self._started, 1)}
        launches = [*self._earlier, self._entry]
        write_record(
            self._path, {"run": self._run.model_dump(mode="json"), "restarts": len(launches) - 1, "launches": launches}
        )
