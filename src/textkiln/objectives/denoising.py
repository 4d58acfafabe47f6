"""BART's objective: write a block of text out again from a copy with spans hidden and sentences shuffled."""

import math
from collections.abc import Callable

import numpy as np

from textkiln.config.objectives import Denoising as Settings
from textkiln.config.run import ResolvedRun
from textkiln.objectives.base import Example
from textkiln.objectives.encoder_decoder import EncoderDecoder
from textkiln.shards.dataset import Row
from textkiln.stream.draw import Draw


def shuffle_sentences(tokens: np.ndarray, starts: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    order = np.arange(len(starts))
    moving = random.permutation(len(starts))[: math.ceil(share * len(starts))]
    order[np.sort(moving)] = moving
    edges = [*starts.tolist(), len(tokens)]
    return np.concatenate([tokens[edges[sentence] : edges[sentence + 1]] for sentence in order.tolist()])


def span_lengths(budget: int, mean: float, random: np.random.Generator) -> np.ndarray:
    """Poisson lengths that add up to the budget exactly: the last is shortened."""
    lengths = np.zeros(0, np.int64)
    totals = lengths
    while budget and (not len(totals) or totals[-1] < budget):
        lengths = np.concatenate([lengths, random.poisson(mean, int(1.5 * budget / mean) + 8)])
        totals = lengths.cumsum()
    if budget:
        last = totals.searchsorted(budget)
        lengths = lengths[: last + 1]
        lengths[last] -= totals[last] - budget
    return lengths


def infill(
    tokens: np.ndarray, unit_starts: np.ndarray, settings: Settings, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that remain, and which of them are to be masks. `unit_starts` are where words or subwords begin."""
    units = len(unit_starts)
    lengths = span_lengths(math.ceil(round(settings.mask_share * units, 9)), settings.mean_span_length, random)
    spans = lengths[lengths > 0]
    chosen = random.choice(units, len(spans), replace=False)
    edges = np.concatenate([unit_starts, [len(tokens)]])
    first, end = edges[chosen], edges[np.minimum(chosen + spans, units)]
    # A token is deleted if it lies in a span behind its first place. So a span that begins inside another loses
    # its mask, as in fairseq.
    reach = np.zeros(len(tokens) + 1, np.int64)
    reach[first + 1] = end
    deleted, masked = np.maximum.accumulate(reach[:-1]) > np.arange(len(tokens)), reach[1:] > 0
    if settings.masks_per_span == "each-token":
        masked |= deleted
    else:
        kept = ~(deleted | masked) if settings.masks_per_span == "none" else ~deleted
        tokens, masked = tokens[kept], masked[kept]

    insertions = len(lengths) - len(spans) + math.ceil(round(settings.insert_share * len(deleted), 9))
    spread_tokens, spread_masked = (np.zeros(len(tokens) + insertions, kind) for kind in (np.int64, bool))
    spread_masked[random.choice(len(spread_masked), insertions, replace=False)] = True
    old = ~spread_masked
    spread_tokens[old], spread_masked[old] = tokens, masked
    return spread_tokens, spread_masked


class Denoising(EncoderDecoder):
    needs_token = "mask"

    def __init__(self, run: ResolvedRun) -> None:
        super().__init__(run)
        assert isinstance(run.settings.objective, Settings)
        self.settings = run.settings.objective
        self._ends = np.array([self.vocabulary.bos]), np.array([self.vocabulary.eos])

    def _wrap(self, tokens: np.ndarray) -> np.ndarray:
        # Only insertions can make a source longer than its target. What is cut then is hidden like a span.
        first, last = self._ends
        return np.concatenate([first, tokens[: self.max_length - 2], last])

    def _corrupt(self, row: Row, random: np.random.Generator) -> np.ndarray:
        settings, tokens = self.settings, row.tokens["text"]
        if settings.shuffle_sentences:
            tokens = shuffle_sentences(tokens, row.sentence_starts, settings.shuffle_sentences, random)
        starts = np.arange(len(tokens))
        if settings.mask_unit == "word":
            starts = starts[self.vocabulary.word_starts[tokens] | (starts == 0)]
        tokens, masked = infill(tokens, starts, settings, random)
        tokens[masked] = self.vocabulary.mask
        if settings.random_token_share:
            replaced = masked & (random.random(len(tokens)) < settings.random_token_share)
            tokens[replaced] = random.integers(1, self.vocabulary.size, replaced.sum())
        if settings.rotate and len(tokens) and random.random() < settings.rotate:
            tokens = np.roll(tokens, -random.integers(len(tokens)))
        return self._wrap(tokens)

    def example(self, draw: Draw) -> Example:
        return {"source": self._corrupt(draw.row, draw.random), "target": self._wrap(draw.row.tokens["text"])}

    def probes(self) -> dict[str, Callable[[Draw], Example]]:
        def swapped(draw: Draw) -> Example:
            """A model that ignores its encoder does as well on these."""
            return {
                "source": self._corrupt(draw.distant_row(), draw.random),
                "target": self._wrap(draw.row.tokens["text"]),
            }

        return {"swapped-source": swapped}


OBJECTIVE = Denoising
