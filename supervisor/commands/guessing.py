"""What a command line that names none of our commands may have meant."""

from collections.abc import Collection, Sequence

_OTHER_NAMES = {"list": "ls", "ps": "ls", "kill": "stop", "cancel": "stop", "help": "--help", "version": "--version"}


def line_meant_by(words: Sequence[str], commands: Collection[str]) -> list[str] | None:
    if words and words[0] in _OTHER_NAMES:
        return [_OTHER_NAMES[words[0]], *words[1:]]
    if words and words[0].endswith(".sh"):
        return ["exec", "--", "bash", *words]
    for word in words:
        if word in commands:
            break
        if word.endswith(".py") or word in ("-m", "--module"):
            return ["run", *words]
        if word.endswith(".toml"):
            return ["up", *words]
    return None
