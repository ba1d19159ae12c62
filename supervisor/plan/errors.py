"""Errors that are the user's to mend."""

from collections.abc import Iterable


class UserError(Exception):
    """The text is written for the user, who gets no traceback."""

    exit_code = 1


class PlanError(UserError):
    """Bad flags or a bad job file."""

    exit_code = 2


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them."""
    import difflib

    choices = list(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
