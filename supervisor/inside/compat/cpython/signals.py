"""The built-in half of `signal`, which spares us the import of `enum`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

c_signal: Any = __import__("_signal")

#: The functions as they were before the probe stood in for them.
set_handler = c_signal.signal
get_handler = c_signal.getsignal
set_wakeup_fd = c_signal.set_wakeup_fd

#: Asks a process that has no probe thread for its stacks.
ASK_SIGNAL: int = c_signal.SIGRTMAX - 6
#: Has faulthandler write them, which needs no GIL.
DUMP_SIGNAL: int = c_signal.SIGRTMAX - 5
