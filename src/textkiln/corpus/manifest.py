"""A corpus's manifest: its parts, what identifies each split, and what was read and dropped."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from textkiln.config.data import SPLITS
from textkiln.files import digest, write_record


def write_manifest(
    path: str, parts: list[dict[str, Any]], trait: str, read: int, dropped: Mapping[str, int], **facts: Any
) -> str:
    """A part is identified by its digest and its value of `trait`. Gives the documents by split, in words."""
    by_split = {split: [part for part in parts if part["split"] == split] for split in SPLITS}
    digests = {split: digest([[part["digest"], part[trait]] for part in own]) for split, own in by_split.items()}
    documents = {split: sum(part["documents"] for part in own) for split, own in by_split.items()}
    counts = {"read": read, "kept": read - sum(dropped.values()), "dropped": dropped, "documents": documents}
    write_record(Path(path), {"digests": digests, **counts, "parts": parts, **facts})
    return ", ".join(f"{count:,} {split}" for split, count in documents.items())
