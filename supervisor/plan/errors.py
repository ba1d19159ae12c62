"""Errors that the user can fix."""

from collections.abc import Iterable


class UserError(Exception):
    """Shown to the user as a message, with no traceback."""

    exit_code = 1


class PlanError(UserError):
    """Bad flags or a bad job file."""

    exit_code = 2


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or lists them all if none is close."""
    import difflib

    choices = list(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
