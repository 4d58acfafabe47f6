"""One use of one example, with the random numbers that belong to it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from textkiln.shards.dataset import Examples, Row

# Held-out noise is the same in every run. No run has this seed, as theirs have 32 bits.
HELD_OUT_SEED = 2**32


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
        return np.random.Generator(np.random.Philox(key=np.array([self.seed, self.position], np.uint64)))

    def distant_row(self) -> Row:
        """The row that lies furthest from this one."""
        return self.examples[(self.index + len(self.examples) // 2) % len(self.examples)]
