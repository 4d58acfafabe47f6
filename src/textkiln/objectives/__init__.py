"""What is learned. Each module turns examples into model inputs, and those into summed losses."""

import importlib

from textkiln.config.run import ResolvedRun
from textkiln.objectives.base import Objective


def objective_of(run: ResolvedRun) -> Objective:
    """The module named by the objective's kind defines `OBJECTIVE`."""
    module = importlib.import_module(f"{__name__}.{run.settings.objective.kind.replace('-', '_')}")
    objective: Objective = module.OBJECTIVE(run)
    return objective
