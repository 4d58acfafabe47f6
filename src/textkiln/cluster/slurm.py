"""Asking Slurm about jobs. Only squeue and scontrol are used, so accounting is not needed."""

import logging
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from textkiln.config.base import slurm_seconds

log = logging.getLogger(__name__)

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class SlurmJob(NamedTuple):
    id: int
    state: str
    comment: str

    @property
    def active(self) -> bool:
        return self.state not in _ENDED


class Allocation(NamedTuple):
    state: str
    seconds_left: int | None
    batch_host: str
    node_list: str
    started: str


def _ask(*command: str) -> str:
    """Slurm's controller can be busy or down for a while, and a run of weeks must outlast that."""
    # SQUEUE_PARTITION and its like would hide jobs.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    pause = 1
    while (result := subprocess.run(command, capture_output=True, text=True, env=environment)).returncode:
        if "invalid job id" in result.stderr.lower():
            raise ProcessLookupError("Slurm no longer knows this job.")
        log.warning(
            "Slurm does not answer %s, so it is asked again in %d s: %s", command[0], pause, result.stderr.strip()
        )
        time.sleep(pause)
        pause = min(2 * pause, 120)
    return result.stdout


def answers() -> bool:
    return bool(shutil.which("sinfo")) and not subprocess.run(["sinfo", "--summarize"], capture_output=True).returncode


def jobs_here() -> list[SlurmJob]:
    """The user's jobs that were submitted from this folder, with those that ended in the last few minutes."""
    jobs = []
    command = ("squeue", "--me", "--all", "--noheader", "--states=all", "--format=%A|%T|%k|%Z")
    for line in _ask(*command).splitlines():
        id_, state, comment, folder = [*line.split("|", 3), "", "", ""][:4]
        if id_.isdigit() and os.path.realpath(folder) == str(Path.cwd().resolve()):
            jobs.append(SlurmJob(int(id_), state, comment))
    return jobs


def own_job() -> int:
    return int(os.environ["SLURM_JOB_ID"])


def allocation() -> Allocation:
    """From squeue, because Snakemake removes nearly all SLURM_ variables from a job."""
    line = _ask("squeue", "--noheader", "--states=all", f"--jobs={own_job()}", "--format=%T|%L|%B|%N|%S")
    state, left, batch_host, node_list, started = line.strip().split("|")
    return Allocation(state, slurm_seconds(left), batch_host, node_list, started)


def host_names(node_list: str) -> list[str]:
    return _ask("scontrol", "show", "hostnames", node_list).split()


def requeue() -> bool:
    return subprocess.run(["scontrol", "requeue", str(own_job())]).returncode == 0
