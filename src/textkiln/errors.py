"""The exception for users' mistakes, and help with wording it."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A problem the user can fix. It is shown as a message, without a traceback, and trying again does not help."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid name, or all of them if none is near."""
    names = sorted(valid)
    if near := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "None is defined."
