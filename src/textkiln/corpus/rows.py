"""What the readers of all formats share: a raw row, and finding each role's column."""

import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

# Four times the length of the Bible. A job holds a few documents at a time, at many times their size.
MOST_CHARACTERS = 16_000_000
TOO_LONG = f"over {MOST_CHARACTERS:,} characters, the limit for a document"


class CutShort(Exception):
    """With the file, the first line that is lost, and perhaps another explanation."""


class RawRow(NamedTuple):
    line: int
    """In a Parquet file or a sheet, the row's number."""
    values: dict[str, Any]
    """By role."""
    problem: str | None = None
    counted_as: str = "bad row"
    """If it has a problem, and is skipped."""


def match(names: Iterable[str], columns: dict[str, str]) -> dict[str, str]:
    """Each role's column as the file spells it: exactly as given, or else with other case, spaces or accents' form."""
    exact = list(names)
    if all(name in exact for name in columns.values()):
        return columns
    loose = {loosely(name): name for name in exact}
    found = {role: name if name in exact else loose.get(loosely(name)) for role, name in columns.items()}
    return {role: name for role, name in found.items() if name is not None}


def loosely(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def missing(names: Iterable[str], columns: dict[str, str]) -> str:
    names = list(names)
    role = next(role for role in columns if role not in match(names, columns))
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    return f"no column '{columns[role]}' for the role {role} (see the corpus's `columns`); found {listed}"
