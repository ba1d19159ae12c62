"""Each launch holds a connection to `exec` for as long as it runs. Both ends are here."""

import collections
import contextlib
import fcntl
import itertools
import os
import signal
import socket

import msgspec
from msgspec import Struct

from ...system import descendants, procfs
from ...system.peers import peer_of
from ...system.procfs import ProcessInfo

_LONGEST_MESSAGE = 1024


class Request(Struct, frozen=True):
    #: A digest of what it runs.
    digest: str
    #: Its parent called the launcher as a function, and hears of a stop by an exception.
    has_caller: bool


class Admission(Struct, frozen=True):
    #: The lowest number that no running launch has.
    slot: int = 0
    #: How many launches had the same digest.
    repeats: int = 0
    #: Set if `exec` is stopping, and the launch must not begin.
    stop_signal: int | None = None


class _Launch(Struct):
    guardian: ProcessInfo
    slot: int | None = None
    #: The write end of a pipe whose closing kills the guardian.
    kill_pipe: int | None = None


def join(address: str, request: Request) -> Admission:
    """For a launch. On another machine, as under `srun`, there is no `exec` to reach, and it runs by itself."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with connection, contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        connection.connect(f"\0{address}")
        connection.send(msgspec.json.encode(request))
        answer, (kill_pipe,), _, _ = socket.recv_fds(connection, _LONGEST_MESSAGE, 1)
        os.set_inheritable(kill_pipe, False)
        fcntl.fcntl(kill_pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(kill_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(kill_pipe, fcntl.F_SETFL, os.O_ASYNC)
        connection.detach()
        return msgspec.json.decode(answer, type=Admission)
    return Admission()


class Launches:
    def __init__(self, address: str) -> None:
        self.count = 0
        #: The programs that called a launcher as a function.
        self.callers: set[tuple[int, int]] = set()
        #: The processes that a launch has run under.
        self.ancestors: set[tuple[int, int]] = set()
        self._running: dict[socket.socket, _Launch] = {}
        self._digests: collections.Counter[str] = collections.Counter()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{address}")
        self._listener.listen(socket.SOMAXCONN)

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._listener, *self._running]

    @property
    def guardians(self) -> list[ProcessInfo]:
        return [launch.guardian for launch in self._running.values()]

    def update(self, stop_signal: int | None) -> None:
        # Oldest first, so that a launch which has ended leaves its slot to the one that follows it.
        for connection in list(self._running):
            self._read(connection, stop_signal)
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                if lineage := descendants.lineage(peer_of(connection).pid):
                    connection.setblocking(False)
                    self._running[connection] = _Launch(lineage[0])
                    self.ancestors |= {each.identity for each in lineage[1:]}
                else:
                    connection.close()

    def _read(self, connection: socket.socket, stop_signal: int | None) -> None:
        launch = self._running[connection]
        try:
            request = msgspec.json.decode(connection.recv(_LONGEST_MESSAGE), type=Request)
            self._admit(connection, launch, request, stop_signal)
        except BlockingIOError:
            pass
        except (OSError, msgspec.DecodeError):
            del self._running[connection]
            connection.close()
            if launch.kill_pipe is not None:
                os.close(launch.kill_pipe)

    def _admit(self, connection: socket.socket, launch: _Launch, request: Request, stop_signal: int | None) -> None:
        taken = {each.slot for each in self._running.values()}
        launch.slot = slot = next(number for number in itertools.count() if number not in taken)
        admission = Admission(slot, self._digests[request.digest], stop_signal)
        self._digests[request.digest] += 1
        self.count += 1
        if request.has_caller and (caller := procfs.info_of(launch.guardian.parent)):
            self.callers.add(caller.identity)
        far_end, launch.kill_pipe = os.pipe()
        try:
            socket.send_fds(connection, [msgspec.json.encode(admission)], [far_end])
        finally:
            os.close(far_end)
