"""The 64-bit hashes by which documents are compared. They are stored beside each text part, a column each."""

import hashlib
import zlib

import numpy as np
import regex

from textkiln.config.data import TEXT_ROLES
from textkiln.config.languages import UNSPACED
from textkiln.corpus.documents import Document

# "input" hashes the source or else the text; "whole" all text and the label.
EXACT = ("input", "whole")
# MinHash over runs of five words. Two texts that share a part s of those agree in some band with the chance
# 1 - (1 - s^8)^14: 5% at 0.5, 56% at 0.7, 92% at 0.8, and over 99.9% at 0.9.
NEAR = tuple(f"band{band}" for band in range(14))
_HASHES_PER_BAND = 8
_SHINGLE = 5
_SHINGLES_AT_ONCE = 8192

# In scripts without spaces, each character counts as a word.
_WORD = regex.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_FACTORS = np.frombuffer(hashlib.shake_128(b"textkiln").digest(8 * 128), "<u8") | np.uint64(1)


def _plain(document: Document) -> dict[str, str]:
    """Case and white space make no difference."""
    return {role: " ".join("".join(document[role]).lower().split()) for role in TEXT_ROLES if role in document}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def exact(document: Document) -> list[int]:
    texts = _plain(document)
    given = _hash(texts.get("source") or texts["text"])
    return [given, given if len(document) == 1 else _hash("\n".join([*texts.values(), document.get("label", "")]))]


def near(document: Document) -> list[int]:
    text = " ".join(_plain(document).values())
    words = np.fromiter(map(zlib.crc32, map(str.encode, _WORD.findall(text) or [text])), np.uint64)
    windows = np.lib.stride_tricks.sliding_window_view(words, min(_SHINGLE, len(words)))
    shingles = windows @ _FACTORS[-windows.shape[1] :]
    shingles ^= shingles >> np.uint64(29)
    factors = _FACTORS[: len(NEAR) * _HASHES_PER_BAND]
    pieces = (shingles[at : at + _SHINGLES_AT_ONCE, None] for at in range(0, len(shingles), _SHINGLES_AT_ONCE))
    least = np.min([(piece * factors).min(0) for piece in pieces], 0)
    return list((least.reshape(len(NEAR), -1) @ _FACTORS[:_HASHES_PER_BAND]).tolist())
