"""Dividing an update over ranks, and each rank's part into micro-batches with little padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def deal(lengths: np.ndarray, rank: int, ranks: int) -> np.ndarray:
    """The slots of one rank. Examples are dealt longest first, back and forth, so that ranks get about equal work."""
    turn = np.arange(len(lengths)) % (2 * ranks)
    return np.argsort(-lengths, kind="stable")[np.minimum(turn, 2 * ranks - 1 - turn) == rank]


@dataclass(frozen=True)
class Shape:
    """What a micro-batch may look like."""

    tokens: int
    """The most rows times padded length."""
    max_length: int
    multiple: int = 1
    """Lengths are padded to a multiple of this, which keeps shapes few."""

    def padded(self, length: int) -> int:
        return max(length, min(-(-length // self.multiple) * self.multiple, self.max_length))

    def cut(self, lengths: Sequence[int]) -> list[list[int]]:
        """Indices in groups of similar length."""
        remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        groups = []
        while remaining:
            room = max(1, self.tokens // self.padded(lengths[remaining[0]]))
            # As few groups as fit, of equal size, so that the last is not a sliver.
            size = -(-len(remaining) // -(-len(remaining) // room))
            groups.append(remaining[:size])
            remaining = remaining[size:]
        return groups

    def pad(self, rows: Sequence[np.ndarray], value: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows as one array, and which of its places are real."""
        lengths = np.array([len(row) for row in rows])
        real = np.arange(self.padded(int(lengths.max()))) < lengths[:, None]
        padded = np.full(real.shape, value, np.int64)
        padded[real] = np.concatenate(rows)
        return padded, real
