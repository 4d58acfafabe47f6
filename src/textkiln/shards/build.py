"""The shards stage: text parts become token ids, and a dataset lists the examples in them."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from textkiln import store
from textkiln.config.data import SPLITS, TEXT_ROLES
from textkiln.corpus.parts import Part
from textkiln.errors import UserError
from textkiln.files import atomic_file, atomic_folder, digest, read_record, write_record
from textkiln.shards.indexed import Indexed, IndexedWriter
from textkiln.shards.labels import check_labels, count_labels
from textkiln.shards.layouts import divide, lengths_of
from textkiln.tokenization.sample import sample_to_measure
from textkiln.tokenization.vocabulary import Vocabulary, describe
from textkiln.tokenization.words import WordEncoder

log = logging.getLogger(__name__)


def encode_shards(tokenizer: str, parts: list[str]) -> None:
    vocabulary = Vocabulary(Path(tokenizer))
    encoder = WordEncoder(vocabulary)
    for part in parts:
        if not (shard := store.shard(vocabulary.digest, part)).exists():
            with atomic_folder(shard) as partial:
                tokens = _encode(Part(part), encoder, vocabulary.size, partial)
            log.info("%s: %s tokens", shard, f"{tokens:,}")


def _encode(part: Part, encoder: WordEncoder, size: int, folder: Path) -> int:
    writers = {role: IndexedWriter(folder / role, size) for role in part.roles if role in TEXT_ROLES}
    classes: dict[str, int] = {}
    labels: list[int] = []
    weights: list[float] = []
    for group in part:
        for role, writer in writers.items():
            sentences = [sentence for document in group[role] for sentence in document]
            writer.add(encoder.encode(sentences), [len(document) for document in group[role]])
        labels += [classes.setdefault(label, len(classes)) for label in group.get("label", ())]
        weights += group.get("weight", ())
    for writer in writers.values():
        writer.finish()
    if labels:
        np.save(folder / "label.npy", np.array(labels, "<i4"))
    if weights:
        np.save(folder / "weight.npy", np.array(weights, "<f4"))
    tokens = {role: writer.tokens for role, writer in writers.items()}
    write_record(folder / "shard.json", {"roles": part.roles, "tokens": tokens, "classes": list(classes)})
    return sum(tokens.values())


def index_examples(
    name: str, manifest: str, tokenizer: str, roles: list[str], layout: dict[str, Any], dataset: str
) -> None:
    """Divide each shard by the layout of the first of `roles`, and list the shards by split."""
    role = roles[0]
    corpus, vocabulary = read_record(Path(manifest)), Vocabulary(Path(tokenizer))
    table_name = f"examples-{digest([role, layout, store.STAGE_VERSIONS['examples']])}.npy"
    splits: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}
    notes: Counter[str] = Counter()
    for part in corpus["parts"]:
        shard = store.shard(vocabulary.digest, part["digest"])
        record = read_record(shard / "shard.json")
        table, counts = divide(Indexed(shard / role).checked(), layout)
        if not (shard / table_name).exists():
            with atomic_file(shard / table_name) as partial:
                np.save(partial, table)
        notes += Counter(counts)
        if len(table):
            tokens = int(lengths_of(table).sum())
            described = {"path": str(shard), "source": part["source"], "examples": len(table), "tokens": tokens}
            splits[part["split"]].append(described | {"roles": record["roles"], "classes": record["classes"]})
    if not splits["train"]:
        raise UserError(f"corpora.{name}: the tokenizer leaves no token of the training text.")
    if "label" in roles:
        check_labels(name, splits)
        notes.update(count_labels(name, splits["train"]))
    trained = {shard["source"] for shard in splits["train"]}
    for alone in (shard for split in SPLITS[1:] for shard in splits[split] if shard["source"] not in trained):
        notes[f"held-out examples of {alone['source']}, which has none to train on"] += alone["examples"]
    measures = vocabulary.measure(sample_to_measure(corpus))
    write_dataset(name, Path(dataset), role, layout["kind"], table_name, splits, notes, measures)


def write_dataset(
    name: str,
    path: Path,
    role: str,
    layout: str,
    table: str,
    splits: dict[str, list[dict[str, Any]]],
    notes: Counter[str],
    measures: dict[str, float] | None,
) -> None:
    write_record(
        path, {"role": role, "layout": layout, "table": table, "splits": splits, "notes": notes, "tokenizer": measures}
    )
    examples = ", ".join(f"{sum(shard['examples'] for shard in shards):,} {split}" for split, shards in splits.items())
    remarks = "".join(f"; {note}: {count:,}" for note, count in notes.items())
    measured = f" The tokenizer gives {describe(measures)}." if measures else ""
    log.info("Examples in %s: %s%s.%s", name, examples, remarks, measured)
