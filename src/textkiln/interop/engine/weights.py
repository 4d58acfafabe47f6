"""The weights of a run that fairseq has trained, for the export."""

from pathlib import Path
from typing import Any

from textkiln.interop import bart
from textkiln.interop.data_bin import Dictionary
from textkiln.interop.pickles import load_checkpoint
from textkiln.interop.weights import fill
from textkiln.objectives.base import Objective
from textkiln.store import FAIRSEQ_STATE


def load_trained(objective: Objective, model: Any, checkpoint: Path) -> None:
    weights = bart.weights_of(load_checkpoint(checkpoint / FAIRSEQ_STATE))
    weights[bart.EMBEDDING] = weights[bart.EMBEDDING][Dictionary(objective.run.tokenizer).theirs]
    fill(model, weights)
