"""Where each run stands, from its files and from Slurm's queue."""

import json
import statistics
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from textkiln import store
from textkiln.cluster import slurm
from textkiln.cluster.jobs import Job, job_of
from textkiln.config.run import ResolvedRun

# Ranks write a heartbeat every few seconds.
_ALIVE_SECONDS = 60
_LINES_FOR_SPEED = 9


@dataclass
class Status:
    name: str
    state: str = "not begun"
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    """Of training, without the queue."""
    slurm: str = ""
    restarts: int = 0
    cause: str | None = None
    log: str | None = None


def queue() -> list[slurm.SlurmJob]:
    return slurm.jobs_here() if slurm.answers() else []


def _is_about(job: Job | None, names: Iterable[str]) -> bool:
    return job is not None and any(job.is_about(name) for name in names)


def status_of(
    name: str, run: ResolvedRun | None, steps: int | None, inputs: list[str], jobs: list[slurm.SlurmJob]
) -> Status:
    """`run` is None while it cannot be resolved. `inputs` name its corpora and tokenizer, whose jobs it waits for."""
    status, launched = Status(name, steps=run.steps if run else steps), 0.0
    own = sorted((job for job in jobs if _is_about(job_of(job), [name, *inputs])), key=lambda job: (job.active, job.id))
    status.slurm = f"{own[-1].state} {own[-1].id}" if own else ""
    if run:
        _add_progress(status, run)
        launched = run.files.record.stat().st_mtime if run.files.record.exists() else 0.0

    if _is_training(name):
        status.state = "training"
    elif own and own[-1].active and (job := job_of(own[-1])):
        status.state = "queued" if own[-1].state == "PENDING" else job.rule.replace("_", " ")
    elif run and run.files.diverged.exists():
        status.state, status.cause, status.log = "diverged", run.files.explain_divergence(name), str(run.files.log)
    elif failed := _last_failure([name, *inputs], launched):
        status.state, status.cause, status.log = "failed", failed.failure.read_text(encoding="utf-8"), str(failed.log)
    elif own and own[-1].state != "COMPLETED" and status.state != "trained" and (job := job_of(own[-1])):
        status.state, status.log = "failed", str(job.log)
        status.cause = f"Slurm ended job {own[-1].id} as {own[-1].state}."
    return status


def _add_progress(status: Status, run: ResolvedRun) -> None:
    lines = [line for line in run.files.metric_lines() if line["step"] <= run.steps]
    status.restarts = max(0, len(run.files.launches()) - 1)
    if run.files.newest_step() >= run.steps:
        status.state = "trained"
    elif run.files.record.exists():
        status.state = "stopped"
    if lines:
        recent = lines[-_LINES_FOR_SPEED:]
        status.step, status.loss = lines[-1]["step"], lines[-1]["loss"]
        status.tokens_per_second = speed = statistics.median(line["tokens_per_second"] for line in recent)
        if speed and status.state != "trained":
            status.seconds_left = (run.steps - status.step) * lines[-1]["tokens"] / status.step / speed


def _is_training(name: str) -> bool:
    for path in store.JOBS.glob("train_run/*.ranks/rank-0.json"):
        with suppress(FileNotFoundError):
            beat = json.loads(path.read_bytes())
            if (
                Job.of(path.parent).is_about(name)
                and not beat["ending"]
                and time.time() - beat["time"] < _ALIVE_SECONDS
            ):
                return True
    return False


def _last_failure(names: list[str], launched: float) -> Job | None:
    """Unless something has been done since: the same work tried again, or the run trained on."""
    failures = [job for job in map(Job.of, store.JOBS.glob("*/*.failure")) if _is_about(job, names)]
    if not failures:
        return None
    job = max(failures, key=lambda job: job.failure.stat().st_mtime)
    when = job.failure.stat().st_mtime
    later_logs = (Job.of(log) for log in store.RESULTS.glob("logs/*/*.log") if log.stat().st_mtime > when)
    retried = any(
        other.stamp != job.stamp and _is_about(other, names) and job.rule in (other.rule, "refuse")
        for other in later_logs
    )
    return None if retried or launched > when else job
