"""A correction to the status polling of Snakemake's Slurm plugin, whose version is pinned for it."""

from typing import Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_executor_plugin_slurm.job_status_query import query_job_status


async def _query_with_all_endings(command: str, logger: Any) -> Any:
    states, duration = await query_job_status(command, logger)
    for job, state in (states or {}).items():
        if state.startswith("CANCELLED"):  # sacct adds by whom
            states[job] = "CANCELLED"
        elif state == "PREEMPTED" and command.startswith("squeue"):  # one that was requeued is PENDING there
            states[job] = "FAILED"
    return states, duration


def recognise_all_endings() -> None:
    """The plugin waits for ever for a job that was preempted without a requeue, or that sacct shows as cancelled."""
    plugin.query_job_status = _query_with_all_endings
