"""Checking and counting a corpus's labels."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from textkiln.errors import UserError

log = logging.getLogger(__name__)

_MOST_LISTED = 12
_MARKS_OF_A_GAP = ("na", "n/a", "nan", "null")


def count_labels(name: str, train: list[dict[str, Any]]) -> dict[str, int]:
    """Notes on the rarest classes. A stray label, such as a cut one, would otherwise become a class unseen."""
    rows: Counter[str] = Counter()
    for shard in train:
        rows.update(
            dict(zip(shard["classes"], np.bincount(np.load(Path(shard["path"], "label.npy"))).tolist(), strict=True))
        )
    rarest = rows.most_common()[-_MOST_LISTED:]
    if odd := [label for label, count in rarest if label.lower() in _MARKS_OF_A_GAP or count <= 2 < rows.total() / 50]:
        log.warning("Warning: in %s, these labels may be mistakes, and each becomes a class: %s.", name, odd)
    return {"classes": len(rows)} | {f"training rows labelled {label!r}": count for label, count in rarest}


def check_labels(name: str, splits: dict[str, list[dict[str, Any]]]) -> None:
    labels = {split: {label for shard in shards for label in shard["classes"]} for split, shards in splits.items()}
    if len(labels["train"]) < 2:
        raise UserError(
            f"corpora.{name}: every training row has the label {min(labels['train'])!r}. Is it the right column?"
        )
    for split, found in labels.items():
        if unseen := sorted(found - labels["train"]):
            raise UserError(f"corpora.{name}: the {split} split has labels that no training row has: {unseen[:5]}.")
    spellings: dict[str, str] = {}
    for label in sorted(labels["train"]):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise UserError(
                f"corpora.{name}: the labels {other!r} and {label!r} differ only in case. Spell them alike."
            )
