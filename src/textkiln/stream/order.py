"""The endless order of a run's examples: a pure function of the data, the settings and the position."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from textkiln.config.run import ResolvedRun
from textkiln.shards.dataset import Examples
from textkiln.stream.blend import blend
from textkiln.stream.permutation import hashed, permute


class Order:
    def __init__(self, corpora: Sequence[Examples], shares: Sequence[float | None], kind: str, seed: int) -> None:
        """A share of None stands for the corpus's size."""
        self.corpora, self._kind, self._seed = corpora, kind, seed
        self.examples = Examples([shard for corpus in corpora for shard in corpus.shards])
        self._starts = np.cumsum([0, *map(len, corpora)])
        self._weights = [Fraction(str(share or len(corpus))) for corpus, share in zip(corpora, shares, strict=True)]

    @classmethod
    def of(cls, run: ResolvedRun) -> "Order":
        corpora = [Examples.of(dataset, "train") for dataset in run.datasets.values()]
        return cls(corpora, [run.settings.data[name] for name in run.datasets], run.settings.order, run.settings.seed)

    @property
    def shares(self) -> list[float]:
        return [float(weight / sum(self._weights)) for weight in self._weights]

    def indices(self, start: int, count: int) -> np.ndarray:
        """The examples at positions start to start + count, as indices into `self.examples`."""
        return self._by_shard(start, count) if self._kind == "by-shard" else self._mixed(start, count)

    def _mixed(self, start: int, count: int) -> np.ndarray:
        indices = np.empty(count, np.int64)
        for corpus, slots, before in blend(self._weights, start, count):
            size = len(self.corpora[corpus])
            passes, positions = np.divmod(before + np.arange(len(slots)), size)
            indices[slots] = self._starts[corpus] + permute(positions, size, hashed(self._seed, corpus, passes))
        return indices

    def _by_shard(self, start: int, count: int) -> np.ndarray:
        sizes = self.examples.sizes
        runs = []
        while count:
            pass_, position = divmod(start, len(self.examples))
            shards = np.argsort(hashed(self._seed, pass_, np.arange(len(sizes))), kind="stable")
            ends = np.cumsum(sizes[shards])
            turn = ends.searchsorted(position, "right")
            shard, taken = shards[turn], min(count, int(ends[turn]) - position)
            positions = position - (ends[turn] - sizes[shard]) + np.arange(taken)
            shuffled = permute(positions, int(sizes[shard]), hashed(self._seed, pass_, shard, 0))
            runs.append(self.examples.starts[shard] + shuffled)
            start, count = start + taken, count - taken
        return np.concatenate(runs)


def describe_mix(run: ResolvedRun, order: Order, step: int) -> list[str]:
    """A line for each corpus: its share of tokens, and its passes by `step` and by the end."""
    tokens = [share * corpus.tokens / len(corpus) for share, corpus in zip(order.shares, order.corpora, strict=True)]
    lines = []
    for name, corpus, share, amount in zip(run.datasets, order.corpora, order.shares, tokens, strict=True):
        done, total = (share * run.first_example(at + 1) / len(corpus) for at in (step, run.steps))
        lines.append(
            f"  {name}: {amount / sum(tokens):.2%} of tokens, {share:.2%} of examples; {done:,.2f} passes done, "
            f"{total:,.2f} by step {run.steps:,}; a pass is {len(corpus):,} examples, {corpus.tokens:,} tokens"
        )
    return lines
