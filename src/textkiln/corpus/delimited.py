"""Reading the rows of a CSV or TSV file."""

import csv
import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from textkiln.corpus.headers import LINES_ABOVE_HEADER, Header, find_header
from textkiln.corpus.rows import MOST_CHARACTERS, TOO_LONG, CutShort, RawRow
from textkiln.corpus.sources import RawFile
from textkiln.errors import UserError

log = logging.getLogger(__name__)

# A non-character, which no text holds.
_NO_SEPARATOR = "\ufdd0"
_AS_TEXT = "If quotes are ordinary text in this file, give its corpus `quoting: false`."


def _readings(top: list[str], separators: str) -> Iterator[tuple[tuple[int, str], list[str]]]:
    """Each line under each separator, first under the one that divides it most."""
    for index, line in enumerate(top):
        each = [
            ((index, mark), next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])) for mark in separators
        ]
        yield from sorted(each, key=lambda reading: -len(reading[1]))


def _of_one_column(below: list[str], separator: str) -> str:
    """Its header shows no separator, and Excel quotes only the one of its locale. So a comma in it is text, unless all
    rows have equally many, and it is the header that lacks names.
    """
    with suppress(csv.Error):
        widths = {len(cells) for cells in csv.reader(below, delimiter=separator, skipinitialspace=True) if cells}
        if len(widths) == 1 and widths != {1}:
            return separator
    return _NO_SEPARATOR


def _looks_like_several_rows(cells: list[str]) -> bool:
    """Whether its quoted line breaks come with just the tabs that each line would need to be a row."""
    text = "".join(cells)
    return 0 < text.count("\n") * (len(cells) - 1) == text.count("\t")


def read_csv(file: RawFile, lines: Iterator[str], columns: dict[str, str], quoting: bool | None) -> Iterator[RawRow]:
    csv.field_size_limit(MOST_CHARACTERS)
    top = list(itertools.islice(lines, LINES_ABOVE_HEADER))
    if not top:
        raise UserError(f"{file.path} is empty.")
    readings = _readings(top, "\t,;|" if file.format == "tsv" else ",;\t|")
    (index, separator), names = find_header(file.path, readings, columns)
    header, below = Header(f"{file.path}, line {index + 1}", names, columns), top[index + 1 :]
    separator = separator if header.width > 1 else _of_one_column(below, separator)
    has_short_rows = False
    for number, cells, is_ended in _records(file, itertools.chain(below, lines), index + 2, separator, quoting):
        if quoting is None and separator == "\t" and _looks_like_several_rows(cells):
            raise UserError(
                f"{file.path}, line {number}: is this one quoted field over several lines, or several rows? "
                f"{_AS_TEXT} If not, give it `quoting: true`."
            )
        if header.needed <= len(cells) < header.named and not has_short_rows and "".join(cells).strip():
            if not is_ended:
                raise CutShort(file.path, number)
            has_short_rows = True
            log.warning(
                "Warning: %s, line %d: %s. Such rows are kept, as some programs leave out empty fields at the end. "
                "If it is half of a row, put the text that has the line break in quotes.",
                *(file.path, number, header.mismatch(cells)),
            )
        yield header.row(number, cells)


def _records(
    file: RawFile, lines: Iterable[str], first: int, separator: str, quoting: bool | None
) -> Iterator[tuple[int, list[str], bool]]:
    """Each with the number of its first line, and whether a line break ends it."""
    number, is_ended = first, True

    def watched() -> Iterator[str]:
        nonlocal is_ended
        for line in lines:
            is_ended = line.endswith("\n")
            yield line

    style: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    reader = csv.reader(watched(), delimiter=separator, strict=True, quoting=style, skipinitialspace=True)
    try:
        for cells in reader:
            yield number, cells, is_ended
            number = first + reader.line_num
    except csv.Error as error:
        if "end of data" in str(error) and not is_ended and number == first + reader.line_num - 1:
            raise CutShort(file.path, number) from None
        # Not skippable: after an open quote there is no telling where the next row begins.
        cause = TOO_LONG if "field limit" in str(error) else error
        if separator == _NO_SEPARATOR and "expected after" in str(error):
            cause = "the header has one column"
        raise UserError(
            f"{file.path}, line {number}: a quoted field does not close properly ({cause}). "
            f"Nothing, not even a space, may follow a closing quote. {_AS_TEXT}"
        ) from None
