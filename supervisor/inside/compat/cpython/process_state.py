"""Where the standard library keeps the state of the process."""

from __future__ import annotations

import _io

from .importing import import_unlisted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

c_io = _io
c_locale = import_unlisted("_locale")
copy_context = import_unlisted("_contextvars").copy_context

#: The name under which `random` holds `os.urandom`.
RANDOMS_URANDOM = "_urandom"
#: By module: globals that are computed at their first use, with the same effect whoever uses them first.
LAZY_GLOBALS = {
    "platform": ("_uname_cache",),
    "sysconfig": ("_CONFIG_VARS", "_CONFIG_VARS_INITIALIZED"),
    "tempfile": ("_name_sequence",),
}


def raw_variables(environ: Any) -> dict[bytes, bytes]:
    """The dict behind `os.environ` and `os.environb`. Reading it calls none of their methods."""
    variables: dict[bytes, bytes] = environ._data
    return variables
