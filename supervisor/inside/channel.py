"""A process's messages to and from its supervisor. We send JSON objects, and it sends short text orders."""

from __future__ import annotations

import errno
import os
from time import monotonic, sleep

from .compat.cpython import quote_json_string
from .compat.cpython.threads import allocate_lock
from .connection import Connection
from .connection import move_to_high_number as move_to_high_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

ADDRESS_VARIABLE = "RANKWARDEN_SOCKET"
#: The role's kind, where the probe is wanted. The first Python process of a unit adds `:PID`.
PROBE_VARIABLE = "RANKWARDEN_PROBE"
#: Set for the ranks of a torchrun inside a unit. Each launch has another value.
LAUNCH_VARIABLE = "RANKWARDEN_LAUNCH"
TEMPLATE_VARIABLE = "RANKWARDEN_TEMPLATE"
#: The function of `rankwarden.launch`. All have one command, so this keeps their learnt imports apart.
FUNCTION_VARIABLE = "RANKWARDEN_FUNCTION"
#: If set, a cold process reports its imports. The value lists the packages of --preload.
WATCH_VARIABLE = "RANKWARDEN_WATCH"
LOADER_VARIABLE = "RANKWARDEN_LOADER_START"
#: Set by --keep-state.
KEEP_STATE_VARIABLE = "RANKWARDEN_KEEP_STATE"
#: Set if the launcher serves the ranks' store: its host, its port, and the launch line's port if there is one.
STORE_VARIABLE = "RANKWARDEN_STORE"
#: Starts a pool worker in a fresh Python.
WORKER_COMMAND = "from _rankwarden_probe.pool.worker import main; main({})"
LONGEST_MESSAGE = 128 * 1024
#: Seconds to keep trying, and between tries, while the supervisor's queue of connections is full.
_CONNECT_LIMIT, _PAUSE = 1.0, 0.01
#: Notices that describe the process, so a new connection has to repeat them.
_REPEATED_NOTICES = ("listening", "cooperating")
_MOST_QUEUED = 100_000
#: Errors that end once the supervisor catches up, and all errors that are worth another try.
_BUSY = (errno.EAGAIN, errno.ETOOMANYREFS)
_TEMPORARY = (*_BUSY, errno.ENOBUFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EBADF)

_connection: Connection | None = None
#: Kept, since the script may clear its environment. Empty with no supervisor.
_address = ""
_connecting = allocate_lock()
_hello: dict[str, object] | None = None
_hello_sent = False
_notices_to_repeat: list[bytes] = []
#: What could not be sent yet, oldest first.
_queued: list[bytes] = []
_sending_queued = allocate_lock()
_finalizing = False


def connect() -> bool:
    """Returns whether there is a supervisor. If it is too busy to take us, each send tries again."""
    global _address
    _address = _address or os.environ.get(ADDRESS_VARIABLE, "")
    deadline = monotonic() + _CONNECT_LIMIT
    while _address:
        try:
            _open()
            return True
        except OSError as error:
            if error.errno not in _TEMPORARY:
                _address = ""
            elif error.errno != errno.EAGAIN or monotonic() > deadline:
                return True
            else:
                sleep(_PAUSE)
    return False


def descriptor() -> int | None:
    """None with no supervisor, or from when the script closes our descriptor until the next send."""
    connection = _connection
    return connection.descriptor.number if connection and connection.descriptor.status() else None


def close() -> None:
    """Also reset all state, which in a fork is the parent's."""
    global \
        _connection, \
        _address, \
        _connecting, \
        _hello, \
        _hello_sent, \
        _notices_to_repeat, \
        _queued, \
        _sending_queued, \
        _finalizing
    connection, _connection, _address = _connection, None, ""
    _hello, _hello_sent, _notices_to_repeat, _queued, _finalizing = None, False, [], [], False
    _connecting, _sending_queued = allocate_lock(), allocate_lock()
    if connection:
        connection.close()


def keep_until_exit() -> None:
    """Send what is queued, and never reconnect: the supervisor takes a closed connection for the process's exit."""
    global _finalizing
    deadline = monotonic() + _CONNECT_LIMIT
    while not send_queued() and _address and monotonic() < deadline:
        sleep(_PAUSE)
    _finalizing = True


def send(kind: str, attached: Sequence[int] = (), **fields: object) -> bool:
    """Returns whether the supervisor is sure to get it. If not, it is queued, and sent before the next message.

    It never raises. It waits only with descriptors attached, and only while a live supervisor cannot take them.
    """
    global _hello, _hello_sent
    if not _address:
        return False
    message = _message(kind, fields)
    if kind == "hello":
        # A hello is never queued or waited for. `_open` sends it first on each new connection.
        _hello = fields
        _hello_sent = descriptor() is not None and not (_try_send(message, attached) and _try_send(message))
        return _hello_sent
    queue_is_empty = send_queued()
    if attached:
        while (error := _try_send(message, attached)) in _BUSY and not _finalizing:
            sleep(_PAUSE)
        return not error
    error = _try_send(message) if queue_is_empty else errno.EAGAIN
    if error in _TEMPORARY and len(_queued) < _MOST_QUEUED:
        _queued.append(message)
    return not error


def notice(what: str) -> None:
    send("notice", what=what)
    if what in _REPEATED_NOTICES:
        _notices_to_repeat.append(_message("notice", {"what": what}))


def send_queued() -> bool:
    """Returns whether the queue is now empty."""
    if _queued and (lock := _sending_queued).acquire(blocking=False):
        try:
            while _queued and _try_send(_queued[0]) not in _TEMPORARY:
                del _queued[:1]
        finally:
            lock.release()
    return not _queued


def receive() -> list[str] | None:
    """The next order, split into words. Empty if there is none yet, and None if the connection has ended."""
    connection = _connection
    if connection is None or not connection.descriptor.status():
        return None
    try:
        return connection.socket.recv(1024).decode().split() or None
    except BlockingIOError:
        return []
    except OSError:
        return None


def _try_send(message: bytes, attached: Sequence[int] = ()) -> int:
    """Returns the error's number, or 0."""
    global _address
    try:
        _open().send(message, attached)
    except OSError as error:
        if isinstance(error, ConnectionError):
            _address = ""
        return error.errno or errno.EIO
    return 0


def _open() -> Connection:
    """The connection, made anew if the script has closed it."""
    global _connection, _hello_sent
    if (connection := _connection) and connection.descriptor.status():
        return connection
    if _finalizing or not (lock := _connecting).acquire(blocking=False):
        raise BlockingIOError(errno.EAGAIN, "cannot connect now")
    try:
        if _connection and _connection is not connection:
            return _connection
        _connection = None
        if connection:
            connection.close()
        connection = Connection(_address)
        try:
            for message in (
                () if _hello is None else (_message("hello", {**_hello, "again": _hello_sent}), *_notices_to_repeat)
            ):
                connection.send(message)
        except BaseException:
            connection.close()
            raise
        _connection, _hello_sent = connection, _hello is not None
        return connection
    finally:
        lock.release()


def _message(kind: str, fields: dict[str, object]) -> bytes:
    return _encode({"type": kind, "at": monotonic(), **fields}).encode()


def _encode(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{_encode(item)}' for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_encode, value)) + "]"
    if isinstance(value, str):
        return quote_json_string(value.encode(errors="backslashreplace").decode())
    return "null" if value is None else str(value).lower()
