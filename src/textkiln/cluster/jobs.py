"""The files through which the controller hands a job its work, and hears back."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from textkiln import store
from textkiln.cluster import slurm
from textkiln.errors import UserError
from textkiln.files import read_record, write_text
from textkiln.logs import start_logging


@dataclass(frozen=True)
class Job:
    rule: str
    id: str
    """What the job works on, a plus sign, and a stamp of the controller's start. The rules' only wildcard."""

    @classmethod
    def of(cls, path: str | Path) -> "Job":
        return cls(Path(path).parent.name, Path(path).stem)

    def file(self, suffix: str) -> Path:
        return store.JOBS / self.rule / f"{self.id}{suffix}"

    @property
    def orders(self) -> Path:
        """All that the job needs to know. It is written once, so later edits of the configuration do not reach it."""
        return self.file(".json")

    @property
    def ticket(self) -> Path:
        """The rule's only declared output. Real results are undeclared, out of Snakemake's reach."""
        return self.file(".done")

    @property
    def failure(self) -> Path:
        """The message of the last attempt."""
        return self.file(".failure")

    @property
    def halt(self) -> Path:
        """Why trying again is pointless."""
        return self.file(".halt")

    @property
    def log(self) -> Path:
        return store.RESULTS / "logs" / self.rule / f"{self.id}.log"

    @property
    def stamp(self) -> str:
        return self.id.rpartition("+")[2].partition(".")[0]

    @property
    def subject(self) -> str:
        """The run, corpus or tokenizer in its label."""
        return re.split(r"[@~+]", self.id)[0]

    @property
    def slurm_comment(self) -> str:
        return f"rule_{self.rule}_wildcards_{self.id}"


class JobFailed(Exception):
    """A failure that has been explained, and that another attempt might not meet."""


def job_of(job: slurm.SlurmJob) -> Job | None:
    found = re.fullmatch(r"rule_(\w+?)_wildcards_(.+)", job.comment)
    return Job(found[1], found[2]) if found else None


def training_jobs(folder: str) -> list[slurm.SlurmJob]:
    """The queued and running jobs that train in a run's folder, whichever controller submitted them."""
    active = ((job, job_of(job)) for job in slurm.jobs_here() if job.active)
    return [
        job
        for job, ours in active
        if ours
        and ours.rule == "train_run"
        and ours.orders.exists()
        and read_record(ours.orders)["run"]["folder"] == folder
    ]


@contextmanager
def running_job() -> Iterator[tuple[Job, dict[str, Any]]]:
    """For a rule's script: yields the job named on the command line and its orders, and sees to log and errors."""
    job = Job.of(sys.argv[1])
    job.log.parent.mkdir(parents=True, exist_ok=True)
    start_logging(job.log)
    log = logging.getLogger(__name__)
    try:
        if job.halt.exists():
            raise UserError(job.halt.read_text(encoding="utf-8"))
        job.failure.unlink(missing_ok=True)
        yield job, read_record(job.orders)
    except (UserError, JobFailed, OSError) as error:
        log.error("Error: %s", error)
        write_text(job.failure, str(error))
        if isinstance(error, UserError):
            write_text(job.halt, str(error))
        sys.exit(1)
    except Exception as error:
        log.exception("Unexpected error:")
        write_text(job.failure, f"Unexpected error: {error!r}")
        sys.exit(1)
