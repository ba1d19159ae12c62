"""Starts `fork_server.py`. It needs no loop, so that the server can start while the supervisor is still importing."""

import contextlib
import os
import resource
import socket
import subprocess

from . import fork_server, linux
from .spawn import Launch, spawn


class ForkServer:
    """Raises OSError or SpawnError. The caller takes over `child`, as after `spawn`."""

    def __init__(self, tag: int) -> None:
        self.tag = tag
        self.line, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with far_end, contextlib.ExitStack() as on_error:
            on_error.callback(self.line.close)
            self.sheet = linux.scratch_file()
            on_error.callback(os.close, self.sheet)
            launch = Launch(
                argv=fork_server.command(far_end.fileno(), self.sheet),
                # Otherwise each fork would look up the same symbols again.
                env={**os.environ, "LD_BIND_NOW": "1"},
                inherits=(far_end.fileno(), self.sheet),
                file_limit=resource.getrlimit(resource.RLIMIT_NOFILE),
            )
            self.child = spawn(launch, subprocess.DEVNULL, subprocess.DEVNULL, tag)
            on_error.pop_all()
        self.line.setblocking(False)

    def close(self) -> None:
        self.line.close()
        os.close(self.sheet)
