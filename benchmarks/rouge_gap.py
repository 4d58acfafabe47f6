"""Our ROUGE against XL-Sum's scorer, by language: `python benchmarks/rouge_gap.py vectors.json`."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from textkiln.evaluation.text_metrics import Rouge
from textkiln.evaluation.words import Stemmer

MEASURES = ("rouge1", "rouge2", "rougeL")

gaps = defaultdict(list)
for row in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))["rows"]:
    ours = Rouge(row["language"], Stemmer(row["language"]))(row["prediction"], [row["reference"]])
    gaps[row["language"]].append([ours[name.lower()] - 100 * row["stemmed"][name] for name in MEASURES])
for language, rows in gaps.items():
    means = " ".join(f"{gap:+.1f}" for gap in np.mean(rows, axis=0))
    print(f"{language}: {len(rows)} pairs; mean gaps {means}; largest {np.abs(rows).max():.1f}")
