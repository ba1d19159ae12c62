"""The C module behind `signal`. Using it avoids importing `enum`."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

c_signal: Any = __import__("_signal")

#: The original functions. `sigterm` patches the ones in the module.
set_handler = c_signal.signal
get_handler = c_signal.getsignal
set_wakeup_fd = c_signal.set_wakeup_fd

#: Asks a process that has no probe thread for its stacks.
ASK_SIGNAL: int = c_signal.SIGRTMAX - 6
#: Makes faulthandler write the stacks, which needs no GIL.
DUMP_SIGNAL: int = c_signal.SIGRTMAX - 5
