"""Reading a command's shell scripts, for the few ways in which they could notice what we add to their environment.

It reads the disk, so do not call it on the loop's thread. A shortage is raised, for the caller to try again.
"""

import os
import re
import signal
from collections.abc import Sequence

from ..inside.patching import BOOT_FOLDER, BOOT_FOR_EMPTY
from .shortage import is_shortage

_LONGEST, _MOST_FILES = 1 << 18, 20
_SHELL_LINE = re.compile(rb"#![^\n]*[/ ](ba|da|z|k|a)?sh\b")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
#: What follows `source`, `.` or a shell, and any name with a shell script's ending.
_RUNS = re.compile(
    r"""(?:^|[\s;&|(/])(?:source|\.|(?:ba|da|z)?sh)[ \t]+(?:-\w+[ \t]+)*(?:"?\$[({].{0,80}?[)}]"?(?=/))?([^\s;&|)]+)"""
)
_ENDING = re.compile(r"(?<![\w./-])[\w./-]+\.(?:ba)?sh\b")

_MESSAGE = re.compile(r"^[ \t]*(echo|printf) [^;&|\n]*", re.MULTILINE)
_USE = r"\$\{?PYTHONPATH\b"
_TEST = rf'(?:-[zn] +"?{_USE}|-v +PYTHONPATH\b)'
#: These add to the variable if it is set, and so give the same folders either way.
_ADDS_IF_SET = re.compile(
    rf"\$\{{PYTHONPATH:?\+:?{_USE}\}}?:?\}}|\bif +\[+ +{_TEST}(?:(?!\bfi\b).){{0,300}}?(?::{_USE}|{_USE}\}}?:(?!-))",
    re.DOTALL,
)
_HAS_DEFAULT = re.compile(rf"""{_TEST}|\$\{{PYTHONPATH:?[-=](?!(""|'')?\}})""")


def is_shell_script(path: str) -> bool:
    first = _head(path, 200)
    if first is None:
        return False
    return bool(_SHELL_LINE.match(first)) or (path.endswith((".sh", ".bash")) and not first.startswith(b"#!"))


def text_of(command: Sequence[str], cwd: str) -> str:
    """The command, and the scripts that it runs or sources, as far as their names can be read from the text."""
    texts, seen = [(" ".join(command), cwd)], set()
    for text, folder in texts:
        own = [command[0]] if len(texts) == 1 and is_shell_script(os.path.join(cwd, command[0])) else []
        for name in (each.replace('"', "").strip("'") for each in (*own, *_RUNS.findall(text), *_ENDING.findall(text))):
            # A name after a variable, as in $HERE/env.sh, is usually relative to the script's folder.
            tail = re.sub(r"^(\$\w+)?/", "", name)
            for path in (os.path.join(cwd, name), os.path.join(folder, tail), os.path.join(cwd, tail)):
                path = os.path.normpath(path)
                if path not in seen and len(texts) <= _MOST_FILES and (content := _head(path, _LONGEST)):
                    seen.add(path)
                    if b"\0" not in content:
                        texts.append((_COMMENT.sub("", content.decode(errors="replace")), os.path.dirname(path)))
    return "\n".join(text for text, _ in texts)


def in_place_of_empty_pythonpath(text: str) -> str | None:
    """None if the scripts need it to stay empty, as ${PYTHONPATH:-src} does."""
    rest, additions = _ADDS_IF_SET.subn("", _MESSAGE.sub("", text))
    if _HAS_DEFAULT.search(rest):
        return None
    return BOOT_FOLDER if additions and not re.search(_USE, rest) else BOOT_FOR_EMPTY


def uses_path_of(program: str, text: str) -> bool:
    """As in $(which torchrun). A mere test of whether it exists does not count."""
    return re.search(rf"(\$\(|`) *(which|command -v|type -[pP]) +{re.escape(program)}(?![\w-])", text) is not None


def has_trap(signum: int, text: str) -> bool:
    name = signal.Signals(signum).name.removeprefix("SIG")
    return re.search(rf"\btrap\b.*\b(SIG)?{name}\b", text) is not None


def _head(path: str, size: int) -> bytes | None:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(size)
    except OSError as error:
        if is_shortage(error):
            raise
    return None
