"""A small Python process that forks the processes of a large job. `runtime/processes/forks.py` is its other end.

A fork of this costs a fraction of one of the supervisor, which has far more memory and descriptors. The forks are
orphaned, so that the supervisor adopts them, and each waits for the supervisor's word. So a program never sees another
parent, and never begins before the supervisor knows its pid.
"""

from __future__ import annotations

import _socket  # Not `socket`; see `before_exec.py`.
import gc
import marshal
import os
import sys

from .before_exec import bare_fork, closer_of_all_but, prepare

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

#: One message carries at most 253 descriptors.
LARGEST_BATCH = 32
#: stdout, stderr, the kill pipe, and the socket for the word to begin and for the report.
_DESCRIPTORS_EACH = 4
#: Shell scripts use the descriptors up to this one by number, as in `exec 9>lock`.
_LAST_FOR_SCRIPTS = 9


def command(line: int, sheet: int) -> list[str]:
    """`line` is a socket for descriptors. `sheet` is a file that holds each request, and then its answer."""
    package = os.path.dirname(os.path.dirname(__file__))
    code = "import sys; sys.path.append(sys.argv[1]); from system.fork_server import serve; serve(*sys.argv[2:])"
    return [sys.executable, "-I", "-S", "-B", "-c", code, package, str(line), str(sheet)]


def write_sheet(sheet: int, items: list[Any]) -> None:
    with open(sheet, "wb", closefd=False) as file:
        file.seek(0)
        file.write(marshal.dumps(items))
        file.truncate()


def read_sheet(sheet: int) -> list[Any]:
    return list(marshal.loads(os.pread(sheet, os.fstat(sheet).st_size, 0)))


def serve(line_number: str, sheet_number: str) -> None:
    """It leaves at the first error, and the supervisor then forks for itself."""
    gc.disable()
    line, sheet = _socket.socket(fileno=int(line_number)), int(sheet_number)
    # These numbers stay taken, so that no program gets its kill pipe under one of them.
    while os.dup(sheet) < _LAST_FOR_SCRIPTS:
        pass
    while True:
        word, attached, flags, _ = line.recvmsg(1, _socket.CMSG_SPACE(4 * LARGEST_BATCH * _DESCRIPTORS_EACH))
        if not word or flags & _socket.MSG_CTRUNC:
            break
        descriptors = [number for *_, data in attached for number in memoryview(data).cast("i")]
        if (parent := bare_fork()) == 0:
            _fork_batch(sheet, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        if parent < 0 or os.waitpid(parent, 0)[1]:
            break
        line.send(b".")
    os._exit(0)


def _fork_batch(sheet: int, descriptors: Sequence[int]) -> None:
    """Answers with fewer pids than it was asked for if a fork fails."""
    try:
        # The server's group is killed when it ends, and a fork may not have left it by then.
        os.setsid()
        # A report that a sibling still held open would hide from the supervisor that a program has begun.
        all_closed, not_closed = os.pipe()
        forks, pids, read, close = [], [], os.read, os.close
        for place, program in enumerate(read_sheet(sheet)):
            own = descriptors[place * _DESCRIPTORS_EACH :][:_DESCRIPTORS_EACH]
            forks.append((closer_of_all_but({0, 1, 2, not_closed, *own}), own[-1], prepare(program, *own)))
        for close_others, report, become in forks:
            if (pid := bare_fork()) < 0:
                break
            if pid == 0:
                close_others()
                close(not_closed)
                become() if read(report, 1) else os._exit(1)
            pids.append(pid)
        close(not_closed)
        read(all_closed, 1)
        write_sheet(sheet, pids)
        os._exit(0)
    finally:
        os._exit(1)
