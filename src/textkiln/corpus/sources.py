"""Finding a corpus's files, and what their names say about them."""

import glob
import importlib.util
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from textkiln.config.data import Corpus
from textkiln.errors import UserError
from textkiln.files import local_path

EXAMPLE = "example:python-reference"

_SPLIT_NAMES = {
    "train": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
}
_COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_FORMATS |= {".parquet": "parquet", ".xlsx": "xlsx", ".txt": "lines", ".source": "aligned", ".target": "aligned"}
_UNREADABLE = {
    (".zip", ".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst"): "Unpack it.",
    (".ods", ".numbers", ".xlsb"): "Save it as .xlsx or CSV.",
}
_PATTERN_PARTS = {"{source}": "(?P<source>[^/]+)", "{split}": "(?P<split>[^/._-]+)", "**/": "(?:.*/)?", "**": ".*"}
_PATTERN_PARTS |= {"*": "[^/]*", "?": "[^/]"}


class RawFile(NamedTuple):
    path: str
    format: str
    source: str | None = None
    split: str | None = None
    reader: int = 0
    readers: int = 1
    """A huge file has several. Each goes through all of it, and does the slow work for its share of the parts."""


def find_files(name: str, corpus: Corpus) -> list[RawFile]:
    found: dict[Path, RawFile] = {}
    for pattern in corpus.files:
        if pattern == EXAMPLE:
            spec = importlib.util.find_spec("pydoc_data.topics")
            assert spec and spec.origin
            found[Path(spec.origin)] = RawFile(spec.origin, "pydoc")
            continue
        # macOS stores accents apart from their letters, and the names stay so when files are copied.
        matches = _expand(local_path(pattern)) or _expand(local_path(unicodedata.normalize("NFD", pattern)))
        if not matches:
            hint = f" It is a folder: for its files, write '{Path(pattern) / '*'}'." * local_path(pattern).is_dir()
            hint += " Its variable is not set." * ("$" in str(local_path(pattern)))
            raise UserError(f"corpora.{name}.files: no file matches '{pattern}' (looked from {Path.cwd()}).{hint}")
        for path, named in matches:
            split = named.get("split")
            if split is not None and split.lower() not in _SPLIT_NAMES:
                raise UserError(f"{path}: '{split}' is no split. Use one of: {', '.join(_SPLIT_NAMES)}.")
            if remedy := next((text for ends, text in _UNREADABLE.items() if path.name.lower().endswith(ends)), None):
                raise UserError(f"{path} cannot be read as it is. {remedy}")
            kind = corpus.format or _format_of(path, name)
            if kind == "aligned":
                path = partner(path, ".source")
                if missing := [side for side in (path, partner(path, ".target")) if not side.exists()]:
                    raise UserError(f"{missing[0]} is missing: .source and .target files come in pairs.")
            file = RawFile(str(path), kind, named.get("source"), split and _SPLIT_NAMES[split.lower()])
            found[path.absolute()] = _merged(found.get(path.absolute(), file), file)
    if corpus.weights and not local_path(corpus.weights).is_file():
        raise UserError(f"corpora.{name}.weights: there is no file '{corpus.weights}'.")
    if corpus.weights and len(found) > 1:
        raise UserError(
            f"corpora.{name}.weights follows the rows of one file, but there are {len(found)}. Use a column."
        )
    return sorted(found.values(), key=lambda file: file.path)


def _merged(first: RawFile, second: RawFile) -> RawFile:
    """What two patterns say of one file."""
    for one, other in ((first.source, second.source), (first.split, second.split)):
        if one and other and one != other:
            raise UserError(f"{first.path}: one pattern in `files` takes it for '{one}', and another for '{other}'.")
    return second._replace(source=first.source or second.source, split=first.split or second.split)


def partner(path: Path, side: str) -> Path:
    return path.with_name(re.sub(r"\.(source|target)(?=(\.\w+)?$)", side, path.name))


def all_paths(file: RawFile, corpus: Corpus) -> list[Path]:
    """Everything that is read for this file."""
    target = [partner(Path(file.path), ".target")] if file.format == "aligned" else []
    return [Path(file.path), *target, *([local_path(corpus.weights)] if corpus.weights else [])]


def fixed_folder(pattern: Path) -> Path:
    """The deepest that exists as it is spelt. So brackets in its name are no wildcard."""
    return next((folder for folder in pattern.parents if folder.is_dir()), Path(pattern.anchor))


def _expand(whole: Path) -> list[tuple[Path, dict[str, str]]]:
    if whole.is_file():
        return [(whole, {})]
    folder = fixed_folder(whole)
    pattern, regex = str(whole.relative_to(folder)), ""
    for part in re.split(r"(\{source\}|\{split\}|\*\*/?|\*|\?|\[[^]]+\])", pattern):
        if part in ("{source}", "{split}") and _PATTERN_PARTS[part] in regex:
            regex += f"(?P={part[1:-1]})"
        else:
            regex += _PATTERN_PARTS.get(part) or ("." if re.fullmatch(r"\[[^]]+\]", part) else re.escape(part))
    matches, wildcards = [], re.sub(r"\{(source|split)\}", "?*", pattern)
    for name in glob.glob(wildcards, root_dir=folder, recursive=True):  # noqa: PTH207 (Path's matches hidden files)
        if (path := folder / name).is_dir() or path.name.startswith("~$"):  # Excel's mark of an open workbook
            continue
        if not (match := re.fullmatch(regex, name)):
            raise UserError(f"{path}: its name does not divide into the parts of '{whole}'.")
        if not path.exists():
            raise UserError(f"{path} is a link to a file that does not exist.")
        matches.append((path, match.groupdict()))
    return matches


def _format_of(path: Path, corpus_name: str) -> str:
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path
    if plain.suffix.lower() not in _FORMATS:
        raise UserError(
            f"{path}: its extension does not tell its format. "
            f"Set corpora.{corpus_name}.format to jsonl, csv, tsv, xlsx, parquet, lines, sentences or aligned; "
            "or, for binarised files, to fairseq or megatron."
        )
    return _FORMATS[plain.suffix.lower()]
