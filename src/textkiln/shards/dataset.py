"""Reading examples out of shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from textkiln.config.data import TEXT_ROLES
from textkiln.files import read_record
from textkiln.shards.indexed import Indexed

_OPEN_FILES = 2048


@dataclass(frozen=True)
class Row:
    """An example's clean content."""

    tokens: dict[str, np.ndarray]
    """By role."""
    sentence_starts: np.ndarray
    """Within the tokens of the role that the layout divided. The first is 0."""
    limit: int
    label: str | None = None
    weight: float = 1.0
    document_starts: np.ndarray | None = None
    """Only in the packed layout."""


@lru_cache(_OPEN_FILES)
def _indexed(folder: str, role: str) -> Indexed:
    return Indexed(Path(folder, role))


@lru_cache(_OPEN_FILES)
def _array(folder: str, name: str) -> np.ndarray:
    return np.asarray(np.load(Path(folder, name), mmap_mode="r"))


class Examples:
    """The examples of some shards, numbered through. Shards are opened when they are first read."""

    def __init__(self, shards: Sequence[dict[str, Any]]) -> None:
        self.shards = shards
        self.sizes = np.array([shard["examples"] for shard in shards], np.int64)
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])
        self.tokens: int = sum(shard["tokens"] for shard in shards)

    @classmethod
    def of(cls, dataset: str, split: str) -> "Examples":
        record = read_record(Path(dataset))
        common = {key: record[key] for key in ("role", "layout", "table")}
        # Absolute, since open files are remembered by path.
        return cls(
            [shard | common | {"path": str(Path(shard["path"]).absolute())} for shard in record["splits"][split]]
        )

    def __len__(self) -> int:
        return int(self.starts[-1])

    def shard_of(self, indices: Any) -> np.ndarray:
        return self.starts.searchsorted(indices, "right") - 1

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """Tokens before noise, without reading them."""
        owners = self.shard_of(indices)
        lengths = np.empty(len(indices), np.int64)
        for owner in np.unique(owners):
            shard, chosen = self.shards[owner], owners == owner
            entries = _array(shard["path"], shard["table"])[indices[chosen] - self.starts[owner]]
            lengths[chosen] = np.minimum(entries["end_token"] - entries["first_token"], entries["limit"])
        return lengths

    @staticmethod
    def documents(shard: dict[str, Any]) -> list[int]:
        """The document of each of a shard's examples."""
        return list(_array(shard["path"], shard["table"])["document"].tolist())

    def __getitem__(self, index: int) -> Row:
        owner = int(self.shard_of(index))
        shard = self.shards[owner]
        folder, main, roles = shard["path"], shard["role"], shard["roles"]
        entry = _array(folder, shard["table"])[index - self.starts[owner]]
        first, end, first_sentence, end_sentence, document, limit = entry.item()
        text = _indexed(folder, main)
        tokens = {
            role: _indexed(folder, role).document(document) for role in roles if role in TEXT_ROLES and role != main
        }
        tokens[main] = text.tokens[first:end]
        return Row(
            {role: ids.astype(np.int64) for role, ids in tokens.items()},
            np.maximum(text.sentence_starts(first_sentence, end_sentence) - first, 0),
            limit,
            shard["classes"][_array(folder, "label.npy")[document]] if "label" in roles else None,
            float(_array(folder, "weight.npy")[document]) if "weight" in roles else 1.0,
            text.document_starts(document, first, end) if shard["layout"] == "packed" else None,
        )
