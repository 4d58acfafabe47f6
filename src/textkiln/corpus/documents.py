"""Turning a raw row into a clean document with a split."""

import hashlib
import math
import re
import unicodedata
from typing import Any

from textkiln.config.data import TEXT_ROLES, Corpus, Split
from textkiln.corpus.rows import MOST_CHARACTERS, TOO_LONG
from textkiln.corpus.sentences import split_sentences
from textkiln.corpus.sources import RawFile

# By role: a list of sentences for each text role, a string for the label, a number for the weight.
Document = dict[str, Any]


class Dropped(Exception):
    """The row is sound, but holds nothing to learn from."""


def clean(values: dict[str, Any], file: RawFile, corpus: Corpus) -> Document:
    """Raises Dropped with the reason, or ValueError for a value that makes no sense. `finished` does the rest."""
    texts = {role: _text(role, value) for role, value in values.items()}
    if empty := [role for role, text in texts.items() if not text]:
        raise Dropped("empty" if len(empty) == len(texts) else f"empty {empty[0]}")
    length = len(texts.get("source") or texts["text"])
    if length < corpus.min_characters:
        raise Dropped("too short")
    if length > (corpus.max_characters or length):
        raise Dropped("too long")
    document: Document = {role: [text] for role, text in texts.items() if role in TEXT_ROLES}
    if file.format == "sentences":
        first, *rest = (line.strip() for line in texts["text"].split("\n"))
        document["text"] = [first, *(f" {line}" for line in rest)]
    if "label" in texts:
        document["label"] = re.sub(r"^(-?\d+)[.,]0+$", r"\1", texts["label"])
    if "weight" in texts:
        document["weight"] = _weight(texts["weight"])
    return document


def finished(document: Document, file: RawFile, corpus: Corpus) -> Document:
    """The slow part of cleaning, which changes neither a document's split nor its `size`."""
    if "text" in document and file.format != "sentences":
        document = document | {"text": split_sentences(document["text"][0], corpus.language or file.source or "en")}
    return _lowered(document) if corpus.lowercase else document


def size(document: Document) -> int:
    return sum(len("".join(document.get(role, ())).encode()) for role in TEXT_ROLES)


def _lowered(document: Document) -> Document:
    return document | {role: [sentence.lower() for sentence in document[role]] for role in document.keys() & TEXT_ROLES}


def _text(role: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"the {role} is of type {type(value).__name__}, not text")
    if value is None or value != value:  # NaN is how data frames write a gap
        return ""
    if len(str(value)) > MOST_CHARACTERS:
        raise ValueError(f"the {role} is {TOO_LONG}")
    text = unicodedata.normalize("NFC", str(value)).replace("\r\n", "\n").strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the {role} holds half of a character (a lone surrogate)") from None
    return text


def _weight(text: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in the weight '{text}' could mark decimals or thousands; use a decimal point")
    try:
        weight = float(text.replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ValueError(f"the weight '{text[:40]}' is not a number of 0 or more")
    return weight


def split_of(document: Document, file: RawFile, corpus: Corpus) -> str:
    """By a hash of the source or else the text, so copies, and pairs that share a source, stay together."""
    if file.split and (file.split != "train" or corpus.split is None):
        return file.split
    shares = corpus.split or Split()
    content = "".join(document.get("source") or document["text"]).encode()
    point = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) / 2**64
    # The two grow from opposite ends, so changing one share moves nothing out of the other split.
    return "test" if point < shares.test else "valid" if point >= 1 - shares.valid else "train"
