"""Streaming the rows of a raw file, whatever its format."""

import csv
import importlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from textkiln.config.data import Corpus
from textkiln.corpus.sources import RawFile, partner
from textkiln.errors import UserError

_LINES_ABOVE_HEADER = 30


class RawRow(NamedTuple):
    line: int
    """In a Parquet file, the row's number."""
    values: dict[str, Any]
    """By role."""
    problem: str | None = None


def read_rows(file: RawFile, corpus: Corpus) -> Iterator[RawRow]:
    columns = corpus.columns.by_role()
    if file.format == "parquet":
        yield from _parquet(file, columns)
        return
    if file.format == "aligned":
        yield from _aligned(file, corpus)
        return
    if file.format in ("lines", "sentences", "pydoc") and set(columns) != {"text"}:
        raise UserError(f"{file.path} is plain text, so it has no columns: it can fill only the role text.")
    if file.format == "pydoc":
        yield from _python_reference()
        return
    with closing(_lines(file, corpus.encoding)) as lines:  # type: ignore[type-var]
        if file.format == "jsonl":
            yield from _jsonl(lines, columns)
        elif file.format == "lines":
            yield from (RawRow(number, {"text": line}) for number, line in enumerate(lines, 1))
        elif file.format == "sentences":
            yield from _sentences(lines)
        else:
            yield from _table(file, lines, columns, corpus.quoting)


def _lines(file: RawFile, encoding: str, newline: str | None = None) -> Iterator[str]:
    count = 0
    try:
        with xopen(
            file.path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=newline, threads=0
        ) as stream:
            for line in stream:
                count += 1
                yield line
    except UnicodeError:
        raise UserError(
            f"{file.path} is not {encoding} text. Give its corpus the setting `encoding`, such as cp1252 or utf-16."
        ) from None
    except Exception as error:  # each decompressor has exception types of its own
        raise UserError(f"{file.path} cannot be read after line {count}; is it cut short? ({error})") from None


def _match(names: Iterable[str], columns: dict[str, str]) -> dict[str, str]:
    """Each role's column as the file spells it: exactly as given, or else with other case or spaces."""
    exact = list(names)
    loose = {name.strip().casefold(): name for name in exact}
    found = {role: name if name in exact else loose.get(name.strip().casefold()) for role, name in columns.items()}
    return {role: name for role, name in found.items() if name is not None}


def _missing(names: Iterable[str], columns: dict[str, str]) -> str:
    names = list(names)
    role = next(role for role in columns if role not in _match(names, columns))
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    return f"no column '{columns[role]}' for the role {role} (see the corpus's `columns`); found {listed}"


def _jsonl(lines: Iterator[str], columns: dict[str, str]) -> Iterator[RawRow]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            yield RawRow(number, {}, f"not a complete JSON object ({getattr(error, 'msg', error)})")
            continue
        if not isinstance(record, dict):
            yield RawRow(number, {}, "not a JSON object; the file should have one object on each line")
        elif len(found := _match(record, columns)) < len(columns):
            yield RawRow(number, {}, _missing(record, columns))
        else:
            yield RawRow(number, {role: record[name] for role, name in found.items()})


def _aligned(file: RawFile, corpus: Corpus) -> Iterator[RawRow]:
    if set(corpus.columns.by_role()) != {"source", "target"}:
        raise UserError(
            f"{file.path} fills the roles source and target. Give its corpus `format: aligned`, and no columns."
        )
    sides = (file, file._replace(path=str(partner(Path(file.path), ".target"))))
    # Only a line feed ends a line: a stray carriage return must not shift the pairs.
    pairs = itertools.zip_longest(*(_lines(side, corpus.encoding, "\n") for side in sides))
    for number, (source, target) in enumerate(pairs, 1):
        if source is None or target is None:
            counts = [number - 1, number + sum(1 for _ in pairs)][:: 1 if source is None else -1]
            raise UserError(
                f"{sides[0].path} has {counts[0]:,} lines, but {sides[1].path} has {counts[1]:,}. "
                "Does a text have a line break in it?"
            )
        yield RawRow(number, {"source": source, "target": target})


def _sentences(lines: Iterator[str]) -> Iterator[RawRow]:
    for blank, group in itertools.groupby(enumerate(lines, 1), key=lambda item: item[1].isspace()):
        if not blank:
            numbers, sentences = zip(*group, strict=True)
            yield RawRow(numbers[0], {"text": "".join(sentences)})


def _find_header(file: RawFile, top: list[str], columns: dict[str, str]) -> tuple[int, str, list[str]]:
    """The first line that names all columns: its index, its separator and its cells."""
    separators = "\t,;|" if file.format == "tsv" else ",;\t|"
    nearest: list[str] = []
    for index, line in enumerate(top):
        readings = [(separator, next(csv.reader([line], delimiter=separator), [])) for separator in separators]
        for separator, cells in sorted(readings, key=lambda reading: -len(reading[1])):
            if len(_match(cells, columns)) == len(columns):
                return index, separator, cells
            if len(nearest) < 2 and len(cells) > len(nearest):
                nearest = cells
    raise UserError(f"{file.path}: {_missing(nearest, columns)}.")


def _table(file: RawFile, lines: Iterator[str], columns: dict[str, str], quoting: bool) -> Iterator[RawRow]:
    csv.field_size_limit(2**31 - 1)
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    index, separator, header = _find_header(file, top, columns)
    found = _match(header, columns)
    if twice := [name for name in found.values() if header.count(name) > 1]:
        raise UserError(f"{file.path}, line {index + 1}: two columns are named '{twice[0]}'.")
    positions = {role: header.index(name) for role, name in found.items()}
    body = itertools.chain(top[index + 1 :], lines)
    reader = csv.reader(
        body, delimiter=separator, strict=True, quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    )
    while True:
        number = index + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Not skippable: after an open quote there is no telling where the next row begins.
            raise UserError(
                f"{file.path}, line {number}: a quoted field does not close properly ({error}). "
                "If quotes are ordinary text in this file, give its corpus `quoting: false`."
            ) from None
        if not "".join(cells).strip():
            yield RawRow(number, dict.fromkeys(positions))
        elif len(cells) <= max(positions.values()) or "".join(cells[len(header) :]).strip():
            yield RawRow(number, {}, f"{len(cells)} fields where the header has {len(header)}")
        else:
            yield RawRow(number, {role: cells[position] for role, position in positions.items()})


def _parquet(file: RawFile, columns: dict[str, str]) -> Iterator[RawRow]:
    import pyarrow.parquet as pq  # slow to import, and planning seldom needs it
    from pyarrow import ArrowException

    try:
        table = pq.ParquetFile(file.path)
        if len(found := _match(table.schema_arrow.names, columns)) < len(columns):
            raise UserError(f"{file.path}: {_missing(table.schema_arrow.names, columns)}.")
        batches = table.iter_batches(batch_size=256, columns=sorted(set(found.values())))
        for number, record in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield RawRow(number, {role: record[name] for role, name in found.items()})
    except (ArrowException, OSError) as error:
        raise UserError(f"{file.path} cannot be read as Parquet: {error}") from None


def _python_reference() -> Iterator[RawRow]:
    """The paragraphs of prose in the language reference that comes with Python."""
    pages = importlib.import_module("pydoc_data.topics").topics.values()
    paragraphs = dict.fromkeys(" ".join(text.split()) for page in pages for text in page.split("\n\n"))
    prose = (text for text in paragraphs if re.fullmatch(r"(?!.*(::=|>>>|\|))[A-Z*].{40,}[.:]", text))
    return (RawRow(number, {"text": text}) for number, text in enumerate(prose, 1))
