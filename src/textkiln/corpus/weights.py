"""Row weights that come in a NumPy file beside a table."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from textkiln.corpus.rows import RawRow
from textkiln.errors import UserError


def with_weights(rows: Iterator[RawRow], path: Path, table: str) -> Iterator[RawRow]:
    """The array has a number for each row that is not blank, or several, of which the largest counts."""
    try:
        array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read as a .npy array of numbers: {error}") from None
    if not isinstance(array, np.ndarray) or array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise UserError(f"{path} should hold one array of numbers, with one or two dimensions.")
    count = 0
    for row in rows:
        blank = not row.problem and all(value is None for value in row.values.values())
        weight = None if blank or count >= len(array) else float(array[count].max())
        count += not blank
        yield row._replace(values=row.values | {"weight": weight})
    if count != len(array):
        raise UserError(f"{path} has {len(array):,} weights, but {table} has {count:,} rows.")
