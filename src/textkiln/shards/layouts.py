"""The ways to divide a shard into examples. Each gives a table with one row per example, and counts worth reporting."""

from collections.abc import Callable

import numpy as np

from textkiln.shards.indexed import Indexed

# Half-open ranges of tokens and sentences; the document; and the most tokens that the example may keep.
EXAMPLE = np.dtype(
    [
        ("first_token", "<i8"),
        ("end_token", "<i8"),
        ("first_sentence", "<i4"),
        ("end_sentence", "<i4"),
        ("document", "<i4"),
        ("limit", "<i4"),
    ]
)
Layout = tuple[np.ndarray, dict[str, int]]


def _edges(shard: Indexed) -> tuple[np.ndarray, np.ndarray]:
    """The token positions at which sentences and documents begin, each closed by the end of the shard."""
    sentences = np.concatenate([[0], np.cumsum(shard.lengths, dtype=np.int64)])
    return sentences, sentences[shard.documents]


def _table(shard: Indexed, first: np.ndarray, end: np.ndarray, limit: np.ndarray | int) -> np.ndarray:
    sentences, documents = _edges(shard)
    table = np.zeros(len(first), EXAMPLE)
    table["first_token"], table["end_token"], table["limit"] = first, end, limit
    table["first_sentence"] = sentences.searchsorted(first, "right") - 1
    table["end_sentence"] = sentences.searchsorted(end, "left")
    table["document"] = documents.searchsorted(first, "right") - 1
    return table


def blocks(shard: Indexed, tokens: int, cross_documents: bool) -> Layout:
    """As many whole sentences as fit. A sentence longer than a block is cut, and goes on in the next."""
    sentences, documents = _edges(shard)
    cuts = [0]
    while (start := cuts[-1]) < sentences[-1]:
        reach = start + tokens
        if not cross_documents:
            reach = min(reach, documents[documents.searchsorted(start, "right")])
        end = sentences[sentences.searchsorted(reach, "right") - 1]
        cuts.append(int(end if end > start else reach))
    table = _table(shard, np.array(cuts[:-1], np.int64), np.array(cuts[1:], np.int64), tokens)
    return table, {"sentences cut across examples": int((shard.lengths > tokens).sum())}


def rows(shard: Indexed) -> Layout:
    """One example for each document."""
    _, documents = _edges(shard)
    first, end = documents[:-1], documents[1:]
    table = _table(shard, first[end > first], end[end > first], np.iinfo(np.int32).max)
    return table, {"documents dropped for having no tokens": int((end == first).sum())}


LAYOUTS: dict[str, Callable[..., Layout]] = {"blocks": blocks, "rows": rows}
