"""Dividing text in any script into the words that ROUGE and METEOR compare, as XL-Sum's scorer does."""

import unicodedata
from collections.abc import Callable
from functools import cache

import regex
import snowballstemmer
from icu4py.breakers import WordBreaker
from nltk.stem.snowball import SnowballStemmer
from TurkishStemmer import TurkishStemmer
from whoosh.lang.stopwords import stoplists

from textkiln.config.languages import NAMES, UNSPACED, language_code

_SHORTEST_STEMMED = 4

_INVISIBLE = regex.compile(r"[\p{Cc}\p{Cf}\ufffd--[\t\n\r]]", regex.V1)
_PUNCTUATION = regex.compile(r"[\p{P}!-/:-@\[-`{-~]")
_UNSPACED = regex.compile(rf"([{UNSPACED}ー]+)")
_WORD = regex.compile(r"(?:\p{L}\p{M}*)+|(?:\p{N}\p{M}*)+|\S\p{M}*")


def spaced(text: str) -> str:
    """With spaces between the words of scripts that write none. The script decides, so no language need be named."""
    return _UNSPACED.sub(lambda run: f" {' '.join(WordBreaker(run[0], 'und'))} ", text)


def is_unspaced(text: str) -> bool:
    return bool(_UNSPACED.search(text))


def words(text: str) -> list[str]:
    """In lower case, without punctuation, and with letters apart from digits."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFC", text).lower())
    found: list[str] = _WORD.findall(spaced(_PUNCTUATION.sub(" ", text)))
    return found


class Stemmer:
    def __init__(self, language: str | None) -> None:
        code = language_code(language or "")
        self._stem: Callable[[str], str] = str
        self._unchanged: frozenset[str] = frozenset()
        self.name = "none"
        if code == "tr":
            self._stem, self.name = TurkishStemmer().stem, "TurkishStemmer"
        elif code == "hi":
            self._stem, self.name = snowballstemmer.stemmer("hindi").stemWord, "Snowball hindi"
        elif code in NAMES:
            self._stem, self.name = SnowballStemmer(NAMES[code]).stem, f"NLTK Snowball {NAMES[code]}"
            self._unchanged = stoplists.get(code, frozenset())  # Snowball's lists, which NLTK would have to download
        self._stem = cache(self._stem)

    def stem(self, word: str) -> str:
        return word if len(word) < _SHORTEST_STEMMED or word in self._unchanged else self._stem(word)
