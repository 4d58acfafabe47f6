"""Stored runs that nothing refers to any more."""

import shutil
from pathlib import Path
from typing import NamedTuple

from textkiln import store
from textkiln.cluster.lock import Locked, writer_lock
from textkiln.config.run import ResolvedRun, launched_in
from textkiln.errors import UserError
from textkiln.files import partial_path
from textkiln.planning.plan import Plan
from textkiln.store import RunFolder


class StoredRun(NamedTuple):
    folder: RunFolder
    name: str
    """Under which it last trained."""
    size: int
    links: list[Path]
    """The folders under results/runs that still show it, though this configuration has no such run."""


def _with_ancestors(runs: list[ResolvedRun]) -> set[str]:
    """A run reads its parent's checkpoint or model at each launch and export."""
    needed: set[str] = set()
    while runs:
        needed.add((run := runs.pop()).fingerprint)
        starts = [Path(path).parents[1] for path in (run.origin, run.initial_model) if path]
        runs += filter(None, (launched_in(start) for start in starts if start.parent == store.RUNS))
    return needed


def unused_runs(plan: Plan, queued: list[ResolvedRun]) -> list[StoredRun]:
    links: dict[str, list[Path]] = {}
    for link in store.RESULTS.glob("runs/*/run.json"):
        links.setdefault(link.resolve().parent.name, []).append(link.parent)
    # A name keeps what it last showed until its new run begins, and also if that cannot be resolved yet.
    shown = [key for key, folders in links.items() if any(folder.name in plan.project.runs for folder in folders)]
    pinned = [run.pin_data for run in plan.project.runs.values() if isinstance(run.pin_data, str)]
    current = [*map(plan.resolved, plan.project.runs), *(launched_in(store.RUNS / key) for key in (*shown, *pinned))]
    needed = _with_ancestors([*queued, *filter(None, current)]) | set(shown)
    others = [run for key in links.keys() - needed if (run := launched_in(store.RUNS / key))]
    needed |= _with_ancestors(others) - links.keys()

    found = []
    for path in sorted(store.RUNS.glob("[0-9a-f]*")):
        if path.name not in needed:
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            run = launched_in(path)
            found.append(StoredRun(RunFolder(path), run.name if run else "-", size, links.get(path.name, [])))
    return found


def delete(run: StoredRun) -> None:
    try:
        with writer_lock(run.folder):
            # Renamed first, so that a kill leaves no half of a run under its fingerprint.
            doomed = run.folder.path.rename(partial_path(run.folder.path))
    except Locked as locked:
        raise UserError(f"{locked} It is not deleted.") from None
    shutil.rmtree(doomed)
    for folder in run.links:
        for link in folder.iterdir():
            if link.is_symlink():
                link.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
