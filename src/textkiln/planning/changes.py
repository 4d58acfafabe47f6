"""Telling the user when a name has come to stand for another run, and stopping if the earlier one was expensive."""

from collections.abc import Callable, Iterator
from typing import Any

from textkiln.config.run import ResolvedRun, launched_as
from textkiln.errors import UserError
from textkiln.provenance import raw_files

_MOST_FILES_NAMED = 5


def notice_of_change(run: ResolvedRun, allowed: bool, is_in_use: Callable[[str], bool]) -> str | None:
    """Raises UserError if it would supersede a protected run. One whose fingerprint `is_in_use` is not superseded."""
    earlier = launched_as(run.name)
    if not earlier or earlier.fingerprint == run.fingerprint:
        return None
    changes = "".join(f"\n  {change}" for change in _differences(earlier, run))
    spent, limit = earlier.files.gpu_hours(), run.settings.protect_gpu_hours
    # Going back to a run that is finished, or further along, is an undo.
    is_undo = run.files.newest_step() >= run.steps or run.files.gpu_hours() >= spent
    if limit is not None and spent > limit and not (allowed or is_undo or is_in_use(earlier.fingerprint)):
        pin = earlier.fingerprinted["data"] != run.fingerprinted["data"]
        raise UserError(
            f"Run {run.name} has used {spent:,.1f} GPU-hours, and would start anew, as this differs:{changes}\n"
            f"No training of it was submitted. To go on with the earlier run, undo that"
            f"{', or set `pin_data: true`' * pin}. To start anew beside it, add `--config supersede={run.name}`."
        )
    if run.files.record.exists():
        return f"Run {run.name} goes back to {run.folder}. The one that it leaves stays in {earlier.folder}:{changes}"
    return (
        f"Run {run.name} has changed, so it starts anew. The earlier one stays in {earlier.folder}, "
        f"and comes back if you undo this:{changes}"
    )


def _differences(earlier: ResolvedRun, run: ResolvedRun) -> Iterator[str]:
    for change in _changed_values(earlier.fingerprinted, run.fingerprinted):
        yield change
        if change.startswith("the training text"):
            yield from _changed_files(*(raw_files(each.origins) for each in (earlier, run)))


def _changed_values(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if before == after:
            continue
        if key in ("data", "tokenizer"):
            yield "the training text or its shares" if key == "data" else "the tokenizer"
        elif isinstance(before or {}, dict) and isinstance(after or {}, dict) and (before or after):
            yield from _changed_values(before or {}, after or {}, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}: {old.get(key, 'default')} -> {new.get(key, 'default')}"


def _changed_files(old: dict[str, dict[str, list[str]]], new: dict[str, dict[str, list[str]]]) -> Iterator[str]:
    for corpus in sorted(old.keys() & new.keys()):
        before, after = old[corpus], new[corpus]
        kinds = {
            "added": after.keys() - before.keys(),
            "removed": before.keys() - after.keys(),
            "changed": {name for name in before.keys() & after.keys() if before[name] != after[name]},
        }
        for kind, names in ((kind, sorted(names)) for kind, names in kinds.items() if names):
            shown = ", ".join(name.removeprefix(f"data/{corpus}/") for name in names[:_MOST_FILES_NAMED])
            more = len(names) - _MOST_FILES_NAMED
            yield f"  {kind} in {corpus}: {shown}" + f" and {more:,} more" * (more > 0)
