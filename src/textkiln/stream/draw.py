"""One use of one example, with the random numbers that belong to it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from textkiln.shards.dataset import Examples, Row

# Held-out noise is the same in every run. No run has this seed, as theirs have 32 bits.
HELD_OUT_SEED = 2**32


class _Key(ISeedSequence):
    """The same as Philox's `key`, with which it would first gather entropy that it does not use."""

    def __init__(self, *words: int) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint64) -> np.ndarray:
        return np.array(self._words, dtype)


@dataclass
class Draw:
    examples: Examples
    index: int
    seed: int
    position: int
    """In the stream. With the seed, it fixes the noise."""
    slot: int
    slots: int
    """The draw's place among those of its update or held-out sample, for stratified noise."""

    @cached_property
    def row(self) -> Row:
        return self.examples[self.index]

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.Generator(np.random.Philox(_Key(self.seed, self.position)))  # type: ignore[arg-type]

    def distant_row(self) -> Row:
        """The row that lies furthest from this one."""
        return self.examples[(self.index + len(self.examples) // 2) % len(self.examples)]
