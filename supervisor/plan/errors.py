"""The error for input that no job can be made from."""

from collections.abc import Iterable


class PlanError(Exception):
    """Bad flags or a bad job file. The text is written for the user."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them."""
    import difflib

    choices = list(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
