"""Corrections to the status polling of Snakemake's Slurm plugin, whose version is pinned for them."""

import time
from typing import Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_executor_plugin_slurm.job_status_query import query_job_status

from textkiln.cluster import slurm
from textkiln.cluster.jobs import job_of

# The Snakemake inside a failing job deletes the job's ticket, so it must be gone before we make one.
_SECONDS_TO_SETTLE = 15

_first_seen: dict[str, float] = {}
_verdicts: dict[str, str] = {}


def _after_eviction(job_id: str) -> str:
    """A training job that lost its nodes, and was not requeued, hands over to a new one without using a retry."""
    if time.monotonic() - _first_seen.setdefault(job_id, time.monotonic()) < _SECONDS_TO_SETTLE:
        return "COMPLETING"
    if job_id not in _verdicts:
        ours = filter(None, (job_of(job) for job in slurm.jobs_here() if str(job.id) == job_id))
        training = next((job for job in ours if job.rule == "train_run"), None)
        if training:
            training.ticket.touch()
        _verdicts[job_id] = "COMPLETED" if training else "FAILED"
    return _verdicts[job_id]


async def _query_with_all_endings(command: str, logger: Any) -> Any:
    states, duration = await query_job_status(command, logger)
    for job_id, state in (states or {}).items():
        if state.startswith("CANCELLED"):  # sacct adds by whom
            states[job_id] = "CANCELLED"
        elif state in ("PREEMPTED", "NODE_FAIL") and command.startswith("squeue"):  # if requeued, it would be PENDING
            states[job_id] = _after_eviction(job_id)
    return states, duration


def recognise_all_endings() -> None:
    """The plugin waits for ever for a job that was preempted without a requeue, or that sacct shows as cancelled."""
    plugin.query_job_status = _query_with_all_endings
