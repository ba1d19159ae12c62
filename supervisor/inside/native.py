"""The built-in half of `signal`, which spares us the import of `enum`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

signals: Any = __import__("_signal")

#: The functions as they were before the probe stood in for them.
set_handler = signals.signal
get_handler = signals.getsignal
set_wakeup_fd = signals.set_wakeup_fd

#: Asks a process that has no probe thread for its stacks.
ASK_SIGNAL: int = signals.SIGRTMAX - 6
#: Has faulthandler write them, which needs no GIL.
DUMP_SIGNAL: int = signals.SIGRTMAX - 5
