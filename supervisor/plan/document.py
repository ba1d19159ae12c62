"""Reads a job file as TOML, accepting byte order marks, UTF-16, UTF-32 and any line ending."""

import codecs
import re
import sys
from typing import Any

from .errors import PlanError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 2**20
_MAX_KEY_PARTS = 16
_MAX_BARE_WORD = 1000
# Closing quotes are optional, so that no match fails and is tried again further on.
_STRING_OR_COMMENT = re.compile(
    "|".join(
        (
            r'"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}',
            r"'''(?:[^']+|'(?!''))*'{0,5}",
            r'"(?:[^"\\\n]+|\\.)*"?',
            r"'[^'\n]*'?",
            r"#[^\n]*",
        )
    ),
    re.DOTALL,
)
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HINTS = (
    ("[\u201c\u201d\u2018\u2019]", "Use straight quotes."),
    ("[\u00a0\u200b\ufeff]", "The line has an invisible character; type its spaces again."),
    (r"=\s*(True|False|TRUE|FALSE)\b", "Write true and false in small letters."),
    (r"^\s*[\w-]+\s*:", "Write `key = value`; this is TOML, not YAML."),
    (r'"[^"]*\\[^"\\btnfru]', "Use 'single quotes' around text with a backslash."),
    (r"""=\s*(?!true|false)[0-9.]*\s*[A-Za-z$/]""", "Text and durations go in quotes."),
)


def load(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PlanError(f"cannot read the job file: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise PlanError(f"the file is over the limit of {MAX_BYTES // 2**20} MiB for a job file")
    text = re.sub("\r\n?", "\n", _decode(data))
    _check_keys_and_numbers(text)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise PlanError("its tables or lists are nested too deeply") from None
    except ValueError as error:
        raise PlanError(f"not valid TOML: {error}{_line_and_hint(text, str(error))}") from None


def _check_keys_and_numbers(text: str) -> None:
    """The parser's time grows with the square of a dotted key's length, and Python will not print a huge number."""
    bare = _STRING_OR_COMMENT.sub(" ", text)
    if any(run.count(".") >= _MAX_KEY_PARTS for run in re.findall(r"\.[\w \t.-]*", bare)):
        raise PlanError("its tables are nested too deeply")
    if max(map(len, re.findall(r"\w+", bare)), default=0) > _MAX_BARE_WORD:
        raise PlanError(f"a key or a number is over the limit of {_MAX_BARE_WORD} characters")


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PlanError(f"line {line} is not valid UTF-8. Save the file as UTF-8.") from None


def _line_and_hint(text: str, error: str) -> str:
    if not (position := re.search(r"at line ([0-9]+)", error)):
        return ""
    line = text.split("\n")[int(position[1]) - 1][:200]
    hint = next((f"\n{hint}" for pattern, hint in _HINTS if re.search(pattern, line)), "")
    return f"\n    {line.strip() if line.isprintable() else repr(line)}{hint}"
