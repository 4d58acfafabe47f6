"""Megatron's sentence-level .bin/.idx files. The layout is in docs/design.md."""

import bisect
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from textkiln.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\0\0"
_TOKEN_TYPES: dict[int, np.dtype] = {4: np.dtype("<i4"), 8: np.dtype("<u2")}


class IndexedWriter:
    def __init__(self, prefix: Path, vocabulary_size: int) -> None:
        self._prefix = prefix
        self._code = 8 if vocabulary_size < 65500 else 4
        self._bin = Path(f"{prefix}.bin").open("wb")  # noqa: SIM115 (closed by finish)
        self._lengths = [np.zeros(0, "<i4")]
        self._document_sizes = [np.zeros(1, "<i8")]
        self.tokens = 0

    def add(self, sentences: Sequence[Sequence[int]], sentences_per_document: Sequence[int]) -> None:
        """Sentences without tokens are left out. Their document keeps its place, so that roles stay aligned."""
        import pyarrow as pa  # not for ranks, which only read

        ids = pa.array(sentences, pa.list_(pa.int32()))
        lengths = ids.value_lengths().to_numpy().astype("<i4")
        documents = np.repeat(np.arange(len(sentences_per_document)), sentences_per_document)
        tokens = ids.flatten().to_numpy().astype(_TOKEN_TYPES[self._code])
        self._bin.write(tokens.tobytes())
        self._lengths.append(lengths[lengths > 0])
        self._document_sizes.append(np.bincount(documents[lengths > 0], minlength=len(sentences_per_document)))
        self.tokens += len(tokens)

    def finish(self) -> None:
        self._bin.close()
        lengths = np.concatenate(self._lengths)
        offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * _TOKEN_TYPES[self._code].itemsize
        documents = np.cumsum(np.concatenate(self._document_sizes), dtype="<i8")
        with Path(f"{self._prefix}.idx").open("wb") as file:
            file.write(_HEADER.pack(MAGIC, 1, self._code, len(lengths), len(documents)))
            for array in (lengths, offsets, documents):
                file.write(array.tobytes())


def mapped(name: str) -> mmap.mmap | bytes:
    with (path := Path(name)).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


class Indexed:
    """Opening takes the same time at any size. The arrays are unaligned: slice them, as searching would copy them."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        index, data = mapped(f"{prefix}.idx"), mapped(f"{prefix}.bin")
        magic, version, code, sentences, documents = _HEADER.unpack(index[: _HEADER.size].ljust(_HEADER.size, b"\0"))
        expected = _HEADER.size + 12 * sentences + 8 * documents
        if (magic, version) != (MAGIC, 1) or code not in _TOKEN_TYPES or len(index) != expected:
            raise UserError(f"{prefix}.idx is damaged. Delete its folder to have it built again.")
        self._item_size = _TOKEN_TYPES[code].itemsize
        self.lengths = np.frombuffer(index, "<i4", sentences, _HEADER.size)
        self._offsets = np.frombuffer(index, "<i8", sentences, _HEADER.size + 4 * sentences)
        # The first sentence of each document, and then the number of sentences.
        self.documents = np.frombuffer(index, "<i8", documents, _HEADER.size + 12 * sentences)
        size = int(self._offsets[-1]) + int(self.lengths[-1]) * self._item_size if sentences else 0
        if len(data) != size or size % self._item_size:
            raise UserError(
                f"{prefix}.bin does not have the size that its index gives. Delete its folder to rebuild it."
            )
        self.tokens = np.frombuffer(data, _TOKEN_TYPES[code])

    def checked(self) -> Self:
        """Reads the whole index, which opening does not."""
        ends, documents = np.cumsum(self.lengths, dtype=np.int64) * self._item_size, self.documents
        in_order = (
            len(documents)
            and (documents[0], documents[-1]) == (0, len(ends))
            and (documents[1:] >= documents[:-1]).all()
        )
        if not in_order or (self.lengths <= 0).any() or not np.array_equal(self._offsets, np.append(0, ends)[:-1]):
            raise UserError(f"{self.prefix}.idx is damaged. Delete its folder to have it built again.")
        return self

    def sentence_starts(self, first: int, end: int) -> np.ndarray:
        return self._offsets[first:end] // self._item_size

    def document_starts(self, first_document: int, first_token: int, end_token: int) -> np.ndarray:
        """Where documents begin in a range of tokens, counted from its start."""
        end = bisect.bisect_left(self.documents, len(self.lengths), first_document)
        end = bisect.bisect_left(
            self.documents, end_token * self._item_size, first_document, end, key=self._offsets.__getitem__
        )
        starts = np.unique(self._offsets[self.documents[first_document:end]]) // self._item_size - first_token
        return starts[starts >= 0]

    def document(self, index: int) -> np.ndarray:
        first, end = self.documents[index : index + 2]
        if first == end:
            return self.tokens[:0]
        starts = self.sentence_starts(first, end)
        return self.tokens[starts[0] : starts[-1] + self.lengths[end - 1]]
