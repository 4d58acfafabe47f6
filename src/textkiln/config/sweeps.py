"""Expanding one block of settings into a run for each combination of values."""

import itertools
import math
import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from textkiln.config.base import Settings
from textkiln.config.source import merge
from textkiln.errors import suggest

MAX_RUNS = 1000


class Override(Settings):
    when: dict[str, Any]
    set: dict[str, Any]


class Sweep(Settings):
    """Keys are dotted, like optimizer.lr. A condition gives swept keys a value, or a list of values, to match."""

    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Dotted keys, like `optimizer.lr`, each with a list of values. There is a run for each combination."""
    sweep_exclude: list[dict[str, Any]] = []
    """Combinations to leave out. Each gives swept keys a value, or a list of values, to match."""
    sweep_overrides: list[Override] = []
    """Entries `{when: CONDITION, set: SETTINGS}` that change the runs that match."""

    @model_validator(mode="after")
    def _conditions_can_match(self) -> Self:
        if (count := math.prod(map(len, self.sweep.values()))) > MAX_RUNS:
            raise ValueError(f"this sweep makes {count:,} runs; the limit is {MAX_RUNS:,}")
        for condition in (*self.sweep_exclude, *(override.when for override in self.sweep_overrides)):
            for key, wanted in condition.items():
                if key not in self.sweep:
                    raise ValueError(f"a condition names '{key}', which is not swept. {suggest(key, self.sweep)}")
                for value in wanted if isinstance(wanted, list) and wanted not in self.sweep[key] else [wanted]:
                    if value not in self.sweep[key]:
                        raise ValueError(f"a condition names {value!r}, which is no swept value of {key}")
        return self

    def expand(self, name: str, common: dict[str, Any]) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
        """The name, settings and swept values of each run."""
        endings = [key.split(".")[-1] for key in self.sweep]
        labels = dict(zip(self.sweep, endings if len(set(endings)) == len(endings) else self.sweep, strict=True))
        runs = []
        for values in itertools.product(*self.sweep.values()):
            chosen = dict(zip(self.sweep, values, strict=True))
            if any(_matches(condition, chosen) for condition in self.sweep_exclude):
                continue
            run = common
            for changes in (chosen, *(change.set for change in self.sweep_overrides if _matches(change.when, chosen))):
                for key, value in changes.items():
                    run = merge(run, _nested(key, value))
            shown = {
                key: self._short(value) if key == "init_from" and value else value for key, value in chosen.items()
            }
            # A model's name speaks for itself.
            parts = (
                f"{labels[key]}-" * (key != "init_from" or not value) + _slug(value) for key, value in shown.items()
            )
            runs.append(("_".join([name, *parts]), run, shown))
        return runs

    def _short(self, model: Any) -> str:
        """Its publisher or folder is kept only where that tells two apart."""
        paths = [str(other).rstrip("/").split("/") for other in self.sweep["init_from"]]
        distinct = (
            n for n in range(1, max(map(len, paths))) if len({_slug(path[-n:]) for path in paths}) == len(paths)
        )
        return "/".join(str(model).rstrip("/").split("/")[-next(distinct, 0) :])


def _matches(condition: dict[str, Any], chosen: dict[str, Any]) -> bool:
    return all(
        chosen[key] == want or (isinstance(want, list) and chosen[key] in want) for key, want in condition.items()
    )


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    key, _, rest = dotted.partition(".")
    return {key: _nested(rest, value) if rest else value}


def _slug(value: Any) -> str:
    """`1e-4` and `0.0001` give one name."""
    is_as_typed = isinstance(value, str) or str(value).isdigit()
    text = str(value).lower() if isinstance(value, bool | None) else str(value) if is_as_typed else repr(value)
    return re.sub(r"[^\w.]+", "-", text).strip("-.")
