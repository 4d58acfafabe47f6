"""Translating our resources into those that Snakemake's Slurm plugin turns into sbatch flags."""

import math
import shlex
import subprocess
from typing import Any

from textkiln.config.resources import Placement, Resources
from textkiln.errors import UserError

PLACEMENT_KEYS = ("slurm_partition", "slurm_account", "qos", "constraint", "slurm_extra")
RANK_KEYS = (*PLACEMENT_KEYS, "nodes", "tasks", "tasks_per_gpu", "gres", "mpi", "cpus_per_task", "mem_mb", "runtime")
_FLAGS = {
    "slurm_partition": "partition",
    "slurm_account": "account",
    "qos": "qos",
    "constraint": "constraint",
    "nodes": "nodes",
    "tasks": "ntasks",
    "gres": "gres",
    "cpus_per_task": "cpus-per-task",
    "mem_mb": "mem",
    "runtime": "time",
}


def placement_request(placement: Placement, *flags: str) -> dict[str, Any]:
    extra = [*flags, *placement.sbatch_flags]
    if placement.mail_user:
        extra.append(f"--mail-user={placement.mail_user}")
    if placement.mail_user or placement.mail_type:
        extra.append(f"--mail-type={placement.mail_type or 'END,FAIL'}")
    return {
        "slurm_partition": placement.partition,
        "slurm_account": placement.account,
        "qos": placement.qos,
        "constraint": placement.constraint,
        "slurm_extra": shlex.join(extra) or None,
    }


def ranks_request(resources: Resources) -> dict[str, Any]:
    """One task on each node, which starts that node's ranks."""
    flags = (
        "--ntasks-per-node=1",
        "--requeue" if resources.requeue else "--no-requeue",
        f"--open-mode={'append' if resources.append_logs else 'truncate'}",
    )
    gpus = ":".join(filter(None, ["gpu", resources.gpu_type, str(resources.slurm_gpus)]))
    return placement_request(resources, *flags) | {
        "nodes": resources.nodes,
        "tasks": resources.nodes,
        "tasks_per_gpu": 0,  # or `tasks` would also become --ntasks-per-gpu
        "gres": gpus if resources.slurm_gpus else None,
        "mpi": "",  # with any value, the plugin does not wrap the job in an srun on one node
        "cpus_per_task": resources.slurm_cpus,
        "mem_mb": resources.memory or 16 * 1024 * resources.slurm_ranks,
        "runtime": math.ceil(resources.runtime),
    }


def try_request(wanted: Placement) -> None:
    """Raises UserError if Slurm would refuse it. Nothing is submitted."""
    request = ranks_request(wanted) if isinstance(wanted, Resources) else token_request(wanted)
    flags = [f"--{flag}={request[key]}" for key, flag in _FLAGS.items() if request.get(key)]
    flags += shlex.split(request["slurm_extra"] or "")
    result = subprocess.run(["sbatch", "--test-only", *flags, "--wrap=true"], capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"Slurm refuses `sbatch {shlex.join(flags)}`: {' '.join(result.stderr.split())}")


def token_request(placement: Placement) -> dict[str, Any]:
    """For a retry that will only repeat why the job must not go on."""
    return placement_request(placement) | {"mpi": "", "cpus_per_task": 1, "mem_mb": 1000, "runtime": 5}
