"""Settings of corpora and tokenizers."""

import codecs
import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from textkiln.config.base import Bytes, Count, Settings, Share, Strings, Whole, as_list

SPLITS = ("train", "valid", "test")
TEXT_ROLES = ("text", "source", "target")


def at_revision(name: str) -> tuple[str, str | None]:
    """Split a Hub name from the commit in NAME@COMMIT."""
    found = re.fullmatch(r"(.+)@([0-9a-f]{40})", name)
    return (found[1], found[2]) if found else (name, None)


class Columns(Settings):
    """The column that holds each role."""

    text: str | None = None
    source: str | None = None
    target: str | None = None
    label: str | None = None
    weight: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if not (self.text or self.source):
            raise ValueError("name a column for the role text, or for source and target")
        return self

    def by_role(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)


class Split(Settings):
    """The shares of documents that are held out, chosen by a hash of their content."""

    valid: Share = 0.05
    test: Share = 0.05

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.valid + self.test > 1:
            raise ValueError("valid and test are shares of all documents, and add up to more than 1")
        return self


class About(Settings):
    """Free text for the data card. It affects no result."""

    description: str | None = None
    origin: str | None = None
    license: str | None = None
    credit: str | None = None


class Corpus(Settings):
    files: Strings = Field(min_length=1)
    """Paths or globs. `{source}` and `{split}` in them name each file's source (its language) and split."""
    format: Literal["jsonl", "csv", "tsv", "parquet", "lines", "sentences", "aligned"] | None = None
    """By default, taken from each file's extension. With fairseq or megatron, the corpus is a `Binarised`."""
    encoding: str = "utf-8"
    quoting: bool = True
    """Whether double quotes enclose fields in CSV and TSV files."""
    language: str | None = None
    """An ISO 639 code, for sentence splitting. By default a file's `{source}`, or else English."""
    columns: Columns = Columns(text="text")
    weights: str | None = None
    """A .npy file with a weight for each row of the corpus's one file."""
    lowercase: bool = False
    min_characters: Whole = 0
    max_characters: Count | None = None
    """Documents whose source, or else text, is outside these lengths are dropped and counted."""
    deduplicate: Literal["exact", "near"] | None = None
    """Across all files. `near` also drops training documents that share most of their wording with another."""
    split: Split | None = None
    """Applies to files that name no split. If given, it also applies to those that name `train`."""
    shard_size: Bytes = 256 * 1024**2
    """Bytes of text after which a file's next shard begins."""
    on_error: Literal["stop", "skip"] = "stop"
    max_errors: Whole = 1000
    """Bad rows per file that `on_error: skip` tolerates."""
    about: About = About()

    @model_validator(mode="before")
    @classmethod
    def _roles_of_aligned_files(cls, values: Any) -> Any:
        if isinstance(values, dict) and "columns" not in values:
            patterns = as_list(values.get("files"))
            by_name = isinstance(patterns, list) and any(str(pattern).endswith(".source") for pattern in patterns)
            if by_name or values.get("format") == "aligned":
                return values | {"columns": {"source": "source", "target": "target"}}
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights and self.columns.weight:
            raise ValueError("take weights from a column or from a file, not both")
        if self.min_characters > (self.max_characters or self.min_characters):
            raise ValueError("min_characters is more than max_characters")
        return self

    @property
    def roles(self) -> list[str]:
        return [*self.columns.by_role(), *(["weight"] if self.weights else [])]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"'{name}' is no known encoding. Common ones are utf-8, utf-16 and cp1252") from None


class TrainedTokenizer(Settings):
    kind: Literal["unigram", "bpe", "byte-bpe", "wordpiece"]
    corpora: Strings = Field(min_length=1)
    vocab_size: Count
    """Special tokens included."""
    lowercase: bool = False
    strip_accents: bool = False
    normalization: Literal["nfkc", "nmt-nfkc", "none"] = "nfkc"
    """Both kinds of NFKC also turn each run of white space into one space."""
    split_digits: bool = False
    character_coverage: float = Field(1.0, ge=0.98, le=1)
    """For unigram and bpe: the share of the text's characters that get a token."""
    sample_size: Bytes = 100 * 1024**2
    sample_temperature: Share = 0.5
    """Each source's part of the sample goes by its size to this power."""
    seed: Whole = 0
    frozen: bool = False
    """Train once, and keep the result when the corpora change."""


class PretrainedTokenizer(Settings):
    pretrained: str
    """A Hub name, a Transformers folder, a `tokenizer.json`, a SentencePiece `.model` or a WordPiece `vocab.txt`."""
    dictionary: str | None = None
    """A fairseq `dict.txt` whose ids the tokens take. If it is also `pretrained`, the result cannot cut text."""
    lowercase: bool = False
    """This and the next two are for a `vocab.txt`, which does not record them."""
    strip_accents: bool = False
    split_digits: bool = False

    @model_validator(mode="after")
    def _bare_vocabulary_only(self) -> Self:
        if (self.lowercase or self.strip_accents or self.split_digits) and not self.pretrained.endswith(".txt"):
            raise ValueError("lowercase, strip_accents and split_digits apply to a vocab.txt; others bring their own")
        return self
