"""Validation during training: the same sample under the same noise each time."""

import math
from typing import Any

import torch

from textkiln.config.run import ResolvedRun
from textkiln.errors import UserError
from textkiln.evaluation.scoring import Sample, Scorer
from textkiln.training.cadence import best_after
from textkiln.training.journal import Progress
from textkiln.training.memory import Room


class Validator:
    def __init__(self, run: ResolvedRun, scorer: Scorer, room: Room, model: Any, examples_per_epoch: int) -> None:
        settings = run.settings
        samples = {
            name: Sample.of(dataset, "valid", settings.validation.examples) for name, dataset in run.datasets.items()
        }
        self._samples = {name: sample for name, sample in samples.items() if sample}
        self._scorer, self._room, self._model, self._metric = scorer, room, model, settings.checkpoint.keep_best
        self._every = settings.validation.every_steps
        self._epochs_per_step = settings.batch_size / examples_per_epoch
        if self._metric and not self._samples:
            raise UserError("checkpoint.keep_best needs validation examples, and this run's data has none.")

    def is_due(self, step: int, last: bool) -> bool:
        if self._every:
            regular = step % self._every == 0
        else:
            now, before = (math.floor(round(at * self._epochs_per_step, 9)) for at in (step, step - 1))
            regular = now > before
        return bool(self._samples) and (regular or last)

    def validate(self, progress: Progress) -> dict[str, Any]:
        """Entries for the step's line of metrics. Notes in `progress` if this step is the best so far."""
        self._model.eval()
        self._scorer.shape = self._room.shape
        with torch.compiler.set_stance("force_eager"):  # compiling for it would take longer than it saves
            tallies = {name: self._scorer.score_whole(sample) for name, sample in self._samples.items()}
        self._model.train()
        overall = self._scorer.metrics(tallies.values())
        progress.best = best_after(progress.best, self._metric, overall, progress.step)
        by_corpus = {name: self._scorer.metrics([tally]) for name, tally in tallies.items()}
        return {f"valid_{name}": value for name, value in overall.items()} | {"valid": by_corpus}
