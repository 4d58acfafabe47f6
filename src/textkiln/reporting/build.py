"""The report stage: scores.csv and report.html."""

import csv
import io
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from textkiln import store
from textkiln.files import read_record, write_record, write_text
from textkiln.reporting import plots

_COLUMNS = ("run", "step", "split", "subset", "metric", "value", "examples", "low", "high", "method")
_FLAGS = ("collapsed", "top_output_share")


def write_report(runs: list[dict[str, Any]], corpora: dict[str, str], stamp: str, key: str) -> None:
    """Each run has its "name", "folder", "steps", "datasets" and the "scores" files that it should have by now."""
    shown = [_read_run(run) for run in runs]
    rows = [
        {"run": run["name"], **row, "metric": metric, "value": value, "method": row["methods"].get(metric, "")}
        | dict(zip(("low", "high"), row["intervals"].get(metric, ("", "")), strict=True))
        for run in shown
        for row in run["rows"]
        for metric, value in row["metrics"].items()
    ]
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerows([_COLUMNS, *([_as_text(row[column]) for column in _COLUMNS] for row in rows)])
    write_text(store.SCORES, table.getvalue())

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    templates.filters["grouped"] = "{:,}".format
    manifests = {name: read_record(Path(path)) for name, path in corpora.items()}
    figures = plots.comparisons(shown)
    write_text(
        store.REPORT, templates.get_template("report.html.j2").render(runs=shown, corpora=manifests, figures=figures)
    )
    write_record(Path(stamp), {"key": key})


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _table(rows: list[dict[str, Any]]) -> dict[str, Any]:
    methods: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        for metric, method in row["methods"].items():
            methods[method]["metrics"][metric] = methods[method]["subsets"][row["subset"]] = None
    metrics = dict.fromkeys(metric for row in rows for metric in row["metrics"] if metric not in _FLAGS)
    return {"rows": rows, "metrics": list(metrics), "methods": methods}


def _read_run(run: dict[str, Any]) -> dict[str, Any]:
    folder, corpora = store.RunFolder(Path(run["folder"])), list(run["datasets"])
    record = read_record(folder.record) if folder.record.exists() else {"launches": []}
    text = folder.metrics.read_text(encoding="utf-8") if folder.metrics.exists() else ""
    lines = [line for line in map(json.loads, text.split("\n")[:-1]) if line["step"] <= run["steps"]]
    results = [read_record(Path(path)) for path in run["scores"] if Path(path).exists()]
    rows = {}
    for result in results:
        for row in result["rows"]:
            subset = corpora[row["subset"]] if isinstance(row["subset"], int) else row["subset"]
            # Keyed, since two milestones can share one best checkpoint.
            key = (result["step"], row["split"], row["subset"], *row["metrics"])
            rows[key] = {"intervals": {}, "methods": {}} | row | {"step": result["step"], "subset": subset}
    tables = defaultdict(list)
    for row in rows.values():
        tables["Scores of generated text" if row["methods"] else "Scores"].append(row)
    launches = record["launches"]
    return run | {
        "launches": launches,
        "gpu_hours": sum(launch["seconds"] * launch["ranks"] for launch in launches if launch["device"] == "cuda")
        / 3600,
        "last_line": lines[-1] if lines else None,
        "diverged": read_record(folder.diverged)["cause"] if folder.diverged.exists() else None,
        "curves": plots.loss_curves(lines, [launch["from_step"] for launch in launches[1:]]) if lines else None,
        "rows": list(rows.values()),
        "tables": {title: _table(members) for title, members in tables.items()},
        "samples": results[-1]["samples"] if results else [],
        "datasets": {name: read_record(Path(path)) for name, path in run["datasets"].items() if Path(path).exists()},
    }
