"""Languages as people name them, and their scripts."""

import re
from functools import cache

# Those that have a stemmer. XL-Sum's file names spell them so.
NAMES = {
    "ar": "arabic",
    "da": "danish",
    "de": "german",
    "en": "english",
    "es": "spanish",
    "fi": "finnish",
    "fr": "french",
    "hi": "hindi",
    "hu": "hungarian",
    "it": "italian",
    "nl": "dutch",
    "no": "norwegian",
    "pt": "portuguese",
    "ro": "romanian",
    "ru": "russian",
    "sv": "swedish",
    "tr": "turkish",
}
# The scripts that put no spaces between words, for a character class of the `regex` package.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# After an underscore only a region or a script, as a source may be named it_support.
_VARIETY = re.compile(r"-.*|_([a-z]{2}|\d{3}|latn|cyrl|hans|hant|arab)$")
_CODES = {name: code for code, name in NAMES.items()}


@cache
def language_code(language: str) -> str:
    """`DE`, `de-AT`, `de_DE` and `German` are all `de`."""
    name = _VARIETY.sub("", language.strip().lower())
    return _CODES.get(name, name)
