"""Tables as spreadsheets save them: with a header somewhere near the top, as CSV or as an Excel workbook."""

import csv
import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from textkiln.corpus.rows import MOST_CHARACTERS, TOO_LONG, RawRow, loosely, match, missing
from textkiln.corpus.sources import RawFile
from textkiln.errors import UserError, suggest

_LINES_ABOVE_HEADER = 30


class _Failed(str):
    """A workbook's cell that holds an error, such as #N/A, in place of a value."""


def _header(where: str, readings: Iterable[tuple[Any, list[str]]], columns: dict[str, str]) -> tuple[Any, list[str]]:
    """The first reading that names all columns, with what it came with."""
    nearest: list[str] = []
    alone = None
    for place, cells in readings:
        named = [cell for cell in cells if cell]
        if len(match(cells, columns)) == len(columns):
            if len(named) > 1 and not alone:
                return place, cells
            if alone and len(named) > 1 and all(cell.strip().isidentifier() for cell in named):
                raise UserError(
                    f"{where}: is the header '{''.join(alone[1])}', or is that a title above the header "
                    f"'{', '.join(named)}'? Remove the title, or give the table's only column another name."
                )
            alone = alone or (place, cells)
        if len(nearest) < 2 and len(named) > len(nearest):
            nearest = named
    if alone:
        return alone
    raise UserError(f"{where}: {missing(nearest, columns)}.")


def _is_header(cells: list[str], spelt: list[str]) -> bool:
    return len(cells) == len(spelt) and all(
        len(cell) < 200 and loosely(cell.lstrip("\ufeff").strip('"')) == name
        for cell, name in zip(cells, spelt, strict=True)
    )


def _body(
    where: str, header: list[str], rows: Iterable[tuple[int, list[str]]], columns: dict[str, str]
) -> Iterator[RawRow]:
    found = match(header, columns)
    spelt = list(map(loosely, header))
    if twice := [
        name
        for role, name in found.items()
        if header.count(name) > 1 or (name != columns[role] and spelt.count(loosely(name)) > 1)
    ]:
        raise UserError(f"{where}: two columns are named '{twice[0]}'.")
    positions = {role: header.index(name) for role, name in found.items()}
    for number, cells in rows:
        if not "".join(cells).strip():
            yield RawRow(number, dict.fromkeys(positions))
        elif errors := [cells[at] for at in positions.values() if at < len(cells) and isinstance(cells[at], _Failed)]:
            yield RawRow(number, {}, f"a formula gives the error {errors[0]}")
        elif len(cells) <= max(positions.values()) or "".join(cells[len(header) :]).strip():
            yield RawRow(number, {}, f"{len(cells)} fields where the header has {len(header)}")
        elif len(header) > 1 and _is_header(cells, spelt):  # where tables were pasted together
            yield RawRow(number, {}, "the header again")
        else:
            yield RawRow(number, {role: cells[position] for role, position in positions.items()})


def read_csv(file: RawFile, lines: Iterator[str], columns: dict[str, str], quoting: bool) -> Iterator[RawRow]:
    csv.field_size_limit(MOST_CHARACTERS)
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))

    def readings() -> Iterator[tuple[tuple[int, str], list[str]]]:
        for index, line in enumerate(top):
            separators = "\t,;|" if file.format == "tsv" else ",;\t|"
            each = [
                ((index, mark), next(csv.reader([line], delimiter=mark, skipinitialspace=True), []))
                for mark in separators
            ]
            yield from sorted(each, key=lambda reading: -len(reading[1]))

    (index, separator), header = _header(file.path, readings(), columns)
    style: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    reader = csv.reader(
        itertools.chain(top[index + 1 :], lines), delimiter=separator, strict=True, quoting=style, skipinitialspace=True
    )

    def rows() -> Iterator[tuple[int, list[str]]]:
        number = index + 2
        try:
            for cells in reader:
                yield number, cells
                number = index + reader.line_num + 2
        except csv.Error as error:
            # Not skippable: after an open quote there is no telling where the next row begins.
            cause = TOO_LONG if "field limit" in str(error) else error
            raise UserError(
                f"{file.path}, line {number}: a quoted field does not close properly ({cause}). "
                "Nothing, not even a space, may follow a closing quote. "
                "If quotes are ordinary text in this file, give its corpus `quoting: false`."
            ) from None

    return _body(f"{file.path}, line {index + 1}", header, rows(), columns)


def read_workbook(file: RawFile, columns: dict[str, str], sheet: str | None) -> Iterator[RawRow]:
    import openpyxl  # slow to import, and planning seldom needs it

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not read
            book = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
        with closing(book):
            yield from _read_sheet(file.path, {each.title: each for each in book.worksheets}, columns, sheet)
    except UserError:
        raise
    except Exception as error:  # of zip, XML and openpyxl
        raise UserError(f"{file.path} cannot be read as an Excel workbook: {error}") from None


def _read_sheet(path: str, sheets: dict[str, Any], columns: dict[str, str], wanted: str | None) -> Iterator[RawRow]:
    if wanted is not None and wanted not in sheets:
        raise UserError(f"{path} has no sheet '{wanted}'. {suggest(wanted, sheets)}")
    headers, problems = {}, []
    for name in sheets if wanted is None else [wanted]:
        try:
            top = itertools.islice(_cells(sheets[name]), _LINES_ABOVE_HEADER)
            headers[name] = _header(f"{path}, sheet {name}", top, columns)
        except UserError as problem:
            problems.append(str(problem))
    if not headers:
        raise UserError(" ".join(problems))
    if len(headers) > 1:
        raise UserError(f"{path}: the sheets {', '.join(headers)} all have these columns. Name one with `sheet`.")
    ((name, (number, header)),) = headers.items()
    # A sheet's columns cannot shift, so cells beside the table are no sign of damage.
    rows = ((at, (cells + [""] * len(header))[: len(header)]) for at, cells in _cells(sheets[name]) if at > number)
    return _body(f"{path}, row {number}", header, rows, columns)


def _cells(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape

    def as_shown(cell: Any) -> str:
        value = cell.value
        if cell.data_type == "e":
            return _Failed(value)
        if isinstance(value, bool):
            return str(value).upper()
        return "" if value is None else unescape(value) if isinstance(value, str) else str(value)

    sheet.reset_dimensions()  # some programs record too few rows
    return enumerate((list(map(as_shown, row)) for row in sheet.iter_rows()), 1)
