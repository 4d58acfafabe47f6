"""Reading flags so that none is lost: each becomes a setting, or is named in a note."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from textkiln.errors import UserError

FILL_IN = "FILL-IN"
OWN_FOLDERS = "results go under results/runs/, and the same command continues a run"
NO_TRACKING = "the log is metrics.jsonl; the run's setting `tracking` mirrors it to TensorBoard or W&B"

_FLAG = re.compile(r"--?[A-Za-z]")
_VARIABLE = re.compile(r"\$[\w{(]|`")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass
class Notes:
    to_do: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)

    def comments(self, urgent: bool = False) -> str:
        sections = {"To do": self.to_do, "Not carried over": self.lost}
        sections |= {} if urgent else {"Remarks": self.remarks, "Not needed": self.needless}
        lines = [
            line
            for title, notes in sections.items()
            if notes
            # Users' text must not end the comment.
            for line in ("", f"# {title}", *(f"#   {''.join(c if c.isprintable() else ' ' for c in n)}" for n in notes))
        ]
        return "".join(f"{line}\n" for line in lines)


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def whole(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise ValueError(text)
    return int(value)


def _key(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


class Flags:
    """A getter without a default gives Ellipsis for a flag that is absent, which leaves the setting out."""

    def __init__(self, notes: Notes) -> None:
        self.notes, self.positional = notes, list[str]()
        self._given: dict[str, tuple[str, list[str]]] = {}
        self.asked: set[str] = set()

    def add(self, name: str, values: list[str]) -> None:
        """As in argparse, the last of a repeated flag counts."""
        if _key(name) in self._given and self._given[_key(name)][1] != values:
            self.lose(_key(name), "it is given again later")
        self._given[_key(name)] = name, values

    def read(self, words: list[str], switches: Collection[str] = (), lists: Collection[str] = ()) -> "Flags":
        """A flag takes the next word, unless it is among the `switches`. Those in `lists` take all that follow."""
        place = 0
        while place < len(words):
            word, place = words[place], place + 1
            if not _FLAG.match(word):
                self.positional.append(word)
                continue
            name, equals, value = word.partition("=")
            values, most = [value] if value else [], 0 if equals or _key(name) in switches else 1
            while place < len(words) and not _FLAG.match(words[place]) and (len(values) < most or _key(name) in lists):
                values.append(words[place])
                place += 1
            self.add(name, values)
        return self

    def expand(self, known: Collection[str]) -> None:
        """Spell out abbreviations, as argparse and sbatch do."""
        for key in [key for key in self._given if key not in known]:
            if len(fitting := [name for name in known if name.startswith(key)]) == 1 and len(key) > 2:
                self._given[fitting[0]] = self._given.pop(key)

    def __contains__(self, key: str) -> bool:
        return key in self._given

    def _show(self, key: str) -> str:
        name, values = self._given[key]
        return (" " if name.startswith("-") else "=").join([name, *values])

    def words(self, *keys: str) -> list[str]:
        """The values of the first of these flags that is given and usable."""
        self.asked |= {*keys}
        for key in (key for key in keys if key in self._given):
            values = self._given[key][1]
            if values and not any(map(_VARIABLE.search, values)):
                self.lose(" ".join(other for other in keys if other != key), f"{self._show(key)} is taken instead")
                return values
            self.lose(key, "its shell variable was not expanded" if values else "it has no value; is a variable unset?")
        return []

    def get(self, keys: str, kind: Callable[[str], Any] = str, default: Any = ...) -> Any:
        """`keys` may hold several spellings, with spaces between."""
        if not (values := self.words(*keys.split())):
            return default
        try:
            return kind(values[0])
        except ValueError:
            shown = self._show(next(key for key in keys.split() if key in self))
            expected = "a whole number" if kind is whole else "a number" if kind is number else "in the flag's form"
            raise UserError(f"{shown}: this should be {expected}.") from None

    def on(self, *keys: str) -> bool:
        """A switch. Transformers' parser lets it have a value."""
        self.asked |= {*keys}
        found = False
        for key in (key for key in keys if key in self):
            value = (self._given[key][1] or ["true"])[0].lower()
            if value not in _TRUTHS:
                self.positional.append(self._given[key][1].pop())
            found |= _TRUTHS.get(value, True)
        return found

    def choose(self, key: str, meanings: Mapping[str, Any], default: str | None, instead: Any = ...) -> Any:
        """What the flag's value means here. One that means nothing here is noted, even if it is the tool's default."""
        if (value := self.get(key, str, default)) is None or value in meanings:
            return meanings.get(value, instead)
        reason = f"textkiln has only {', '.join(meanings)}"
        if key in self:
            self.lose(key, reason)
        else:
            self.notes.lost.append(f"{key} is {value} by default: {reason}")
        return instead

    def lose(self, keys: str, reason: str) -> None:
        self._note(self.notes.lost, keys, reason)

    def needless(self, keys: str, reason: str) -> None:
        self._note(self.notes.needless, keys, reason)

    def _note(self, notes: list[str], keys: str, reason: str) -> None:
        self.asked |= {*keys.split()}
        if given := [key for key in keys.split() if key in self]:
            notes.append(f"{', '.join(map(self._show, given))}: {reason}")
            for key in given:
                del self._given[key]

    def finish(self) -> None:
        """Name all that nothing has asked for."""
        for key in [key for key in self._given if key not in self.asked]:
            near = difflib.get_close_matches(key, self.asked, 1, 0.85)
            self.lose(key, "textkiln has no such setting" + (f". Is it {near[0]}?" if near else ""))
        for word in self.positional:
            cause = "its shell variable was not expanded" if _VARIABLE.search(word) else "it belongs to no known flag"
            self.notes.lost.append(f"{word}: {cause}")

    def needed(self, key: str, kind: Callable[[str], Any], setting: str) -> Any:
        """A flag for which the tool has no default. Without it, the recipe's value applies."""
        if (value := self.get(key, kind)) is ...:
            self.notes.to_do.append(f"The command gives no {key.split()[0]}: check the recipe's {setting}.")
        return value

    def path(self, values: list[str], what: str) -> Any:
        if not values or any(map(_VARIABLE.search, values)):
            self.notes.to_do.append(f"Replace {FILL_IN} with {what}{''.join(f' ({value})' for value in values)}.")
            return FILL_IN
        return values[0] if len(values) == 1 else values


def with_abbreviations(words: list[str], notes: Notes, interpret: Callable[[Flags], Any]) -> Any:
    """For parsers that take abbreviations. A first reading finds the names that they can stand for."""
    interpret(trial := Flags(Notes()).read(words))
    flags = Flags(notes).read(words)
    flags.expand(trial.asked)
    result = interpret(flags)
    flags.finish()
    return result
