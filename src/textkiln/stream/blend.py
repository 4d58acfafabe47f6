"""Interleaving endless streams in given proportions, from any position."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

# Shares are exact up to this denominator, and offsets within a batch times it still fit 64 bits.
_PRECISION = 2**40


def blend(weights: Sequence[Fraction], start: int, count: int) -> Iterator[tuple[int, np.ndarray, int]]:
    """Deal `count` positions from `start`. Yields a stream, its slots among them, and how many it had before.

    The streams are halved again and again. At each level the first half, with share p, has had round(n p) of the
    first n positions, so every stream stays within half an example per level of its share.
    """

    def deal(low: int, high: int, before: int, slots: np.ndarray) -> Iterator[tuple[int, np.ndarray, int]]:
        if not len(slots):
            return
        if high - low == 1:
            yield low, slots, before
            return
        middle = (low + high) // 2
        share = Fraction(sum(weights[low:middle]), sum(weights[low:high])).limit_denominator(_PRECISION)
        taken, remainder = divmod(before * share.numerator + share.denominator // 2, share.denominator)
        totals = (remainder + np.arange(len(slots) + 1) * share.numerator) // share.denominator
        first_half = np.diff(totals) > 0
        yield from deal(low, middle, taken, slots[first_half])
        yield from deal(middle, high, before - taken, slots[~first_half])

    return deal(0, len(weights), start, np.arange(count))
