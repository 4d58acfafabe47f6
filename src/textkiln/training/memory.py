"""Going on with smaller micro-batches when a GPU runs out of memory."""

import logging
import multiprocessing
from dataclasses import replace
from pathlib import Path

from textkiln.errors import UserError
from textkiln.files import read_record, write_record
from textkiln.stream.batching import Shape

log = logging.getLogger(__name__)


class Room:
    """This rank's micro-batch shape. Its loader's workers see it shrink, and later launches begin where it ended."""

    def __init__(self, shape: Shape, note: Path | None = None) -> None:
        self._shape, self._note = shape, note
        tokens = read_record(note)["tokens"] if note and note.exists() else shape.tokens
        if tokens < shape.tokens:
            log.info("Micro-batches hold %s tokens, as more ran out of memory (%s).", f"{tokens:,}", note)
        self._tokens = multiprocessing.RawValue("q", min(tokens, shape.tokens))

    @property
    def shape(self) -> Shape:
        return replace(self._shape, tokens=self._tokens.value)

    def shrink(self, examples: int) -> None:
        """After a failure among so many examples."""
        longest = self._shape.max_length
        if (failed := min(self._tokens.value, examples * longest)) <= longest:
            raise UserError(
                "The GPU runs out of memory even with one example at a time. Turn on activation_checkpointing or "
                "shard_weights under `performance`, or ask for larger GPUs. The run goes on from its newest checkpoint."
            )
        self._tokens.value = tokens = max(longest, failed * 2 // 3)
        log.error("The GPU ran out of memory. Going on with micro-batches of %s tokens.", f"{tokens:,}")  # in any rank
        if self._note:
            write_record(self._note, {"tokens": tokens})
