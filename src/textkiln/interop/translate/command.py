"""A command line as people paste it, and its parts."""

import re
import shlex
from pathlib import PurePath

from textkiln.errors import UserError


def words_of(command: list[str]) -> list[str]:
    """One word is a whole command in quotes. No shell is run on it, so its variables stay as they are."""
    if len(command) == 1:
        text = re.sub(r"\\[ \t]*\r?(\n|$)", " ", command[0].removeprefix("\ufeff"))
        text = re.sub(r"`#[^`]*`|(?<!\S)#.*", "", text)
        text = re.sub(r"\$\(which ([\w-]+)\)|`which ([\w-]+)`", r"\1\2", text)
        try:
            command = shlex.split(text)
        except ValueError as error:
            raise UserError(f"The command cannot be divided into words: {str(error).lower()}.") from None
    words: list[str] = []
    for word in (word.strip() for word in command):
        # Scripts keep a flag and its value as one element of an array.
        words += word.split(None, 1) if re.match(r"--[\w-]+\s", word) else [word]
    return [word for word in words if word not in ("", "\\")]


def divide(words: list[str]) -> tuple[list[str], str, list[str]]:
    """What starts the program, its name, and its own words."""
    for place, word in enumerate(words):
        name = PurePath(word).name
        is_module = place and words[place - 1] == "-m" and not word.startswith(("-", "torch.distributed"))
        if name == "fairseq-train" or (name.endswith(".py") and not word.startswith("-")) or is_module:
            return words[: place - bool(is_module)], name, words[place + 1 :]
    raise UserError(
        "The command names no program, such as fairseq-train or a .py file. Write it after `--`. "
        "Where fairseq is not installed, `$(which fairseq-train)` gives nothing: write fairseq-train."
    )
