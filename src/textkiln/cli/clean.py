"""List superseded runs and their size. Nothing is deleted without --delete."""

import argparse

from textkiln.cli.options import add_configfile, load_plan, size_text
from textkiln.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_configfile(parser)
    parser.add_argument("--delete", nargs="*", metavar="FINGERPRINT", help="these, or else all superseded runs")


def run(arguments: argparse.Namespace) -> None:
    from textkiln.cluster.jobs import job_of
    from textkiln.config.run import ResolvedRun
    from textkiln.files import read_record
    from textkiln.planning.superseded import delete, unused_runs
    from textkiln.reporting.status import queue

    jobs = filter(None, (job_of(job) for job in queue() if job.active))
    orders = (read_record(job.orders) for job in jobs if job.orders.exists())
    queued = [ResolvedRun(**each["run"]) for each in orders if "run" in each]
    plan = load_plan(arguments)
    unused = {stored.folder.path.name: stored for stored in unused_runs(plan, queued)}
    if unknown := set(arguments.delete or ()) - unused.keys():
        raise UserError(f"'{min(unknown)}' is in use, or no fingerprint. Nothing was deleted.")

    # Any stored run could be the one that an unresolved name stands for.
    unresolved = [name for name in plan.project.runs if not plan.resolved(name)]
    superseded = [key for key, stored in unused.items() if not stored.links and not unresolved]
    doubt = "Not in this configuration, but perhaps in another"
    if unresolved:
        doubt = f"Perhaps what {unresolved[0]} stands for, which shows once its data is read"
    groups = {
        "Superseded:": superseded,
        f"{doubt}. They are deleted only by their fingerprint:": [key for key in unused if key not in superseded],
    }
    for heading, keys in ((heading, keys) for heading, keys in groups.items() if keys):
        print(heading)
        for key in keys:
            folder = unused[key].folder
            facts = f"step {folder.newest_step():,}, {folder.gpu_hours():,.1f} GPU-hours, {size_text(unused[key].size)}"
            print(f"  {key}  {unused[key].name}: {facts}")
    chosen = list(dict.fromkeys(arguments.delete or superseded))
    size = size_text(sum(unused[key].size for key in chosen))
    if not chosen:
        print("No run is known to be superseded.")
    elif arguments.delete is None:
        print(f"With --delete, the superseded runs go for good, which frees {size}.")
    else:
        for key in chosen:
            delete(unused[key])
        print(f"Deleted {len(chosen)} run(s), {size}.")
