"""Expanding one block of settings into a run for each combination of values."""

import itertools
import math
import re
from typing import Any

from textkiln.config.source import merge

MAX_RUNS = 1000


def expand(name: str, block: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The block's runs by name. Raises ValueError for a malformed sweep."""
    common = {key: value for key, value in block.items() if key != "sweep"}
    if (axes := block.get("sweep")) is None:
        return {name: common}
    if not isinstance(axes, dict) or not all(isinstance(values, list) and values for values in axes.values()):
        raise ValueError("give each key a list of values, like {optimizer.lr: [1e-4, 3e-4]}.")
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise ValueError(f"this makes {count:,} runs; the limit is {MAX_RUNS:,}.")

    endings = [str(key).split(".")[-1] for key in axes]
    labels = endings if len(set(endings)) == len(endings) else list(axes)
    runs: dict[str, dict[str, Any]] = {}
    for combination in itertools.product(*axes.values()):
        run = common
        for key, value in zip(axes, combination, strict=True):
            run = merge(run, _nested(str(key), value))
        parts = (f"{label}-{_slug(value)}" for label, value in zip(labels, combination, strict=True))
        if (run_name := "_".join([name, *parts])) in runs:
            raise ValueError(f"two combinations would both be named {run_name}. Is a value repeated?")
        runs[run_name] = run
    return runs


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    key, _, rest = dotted.partition(".")
    return {key: _nested(rest, value) if rest else value}


def _slug(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool | None) else str(value)
    return re.sub(r"[^\w.]+", "-", text).strip("-.")
