"""A slot's bytes on a link, followed by their signature. All of this runs on threads."""

import contextlib
import hmac
import os
import socket

from ...inside.state.slot_format import HEAD_SIZE, Head, read_head, write_head
from .folder import CHUNK, chunks_of, write_all

_SILENCE_LIMIT = 30.0
_SIGNATURE = 32


def send(connection: socket.socket, key: bytes, slot: int, head: Head) -> None:
    """It closes `connection` and `slot`. If the slot is overwritten meanwhile, the signature is left blank."""
    with connection, contextlib.ExitStack() as stack:
        stack.callback(os.close, slot)
        connection.settimeout(_SILENCE_LIMIT)
        signature = _signature(key, head)
        for chunk in chunks_of(slot, HEAD_SIZE, HEAD_SIZE + head.size):
            signature.update(chunk)
            connection.sendall(chunk)
        connection.sendall(signature.digest() if read_head(slot) == head else bytes(_SIGNATURE))


def receive(connection: socket.socket, key: bytes, slot: int, head: Head) -> bool:
    """Into an empty slot. It closes `connection` and `slot`, and returns whether the slot now counts."""
    with connection, contextlib.ExitStack() as stack:
        stack.callback(os.close, slot)
        connection.settimeout(_SILENCE_LIMIT)
        signature, buffer = _signature(key, head), memoryview(bytearray(min(CHUNK, head.size)))
        for at in range(0, head.size, CHUNK):
            signature.update(chunk := _fill(connection, buffer[: head.size - at]))
            write_all(slot, chunk, HEAD_SIZE + at)
        if is_whole := hmac.compare_digest(_fill(connection, memoryview(bytearray(_SIGNATURE))), signature.digest()):
            write_head(slot, head)
        return is_whole


def _signature(key: bytes, head: Head) -> "hmac.HMAC":
    return hmac.new(key, repr((*head.key, head.size)).encode(), "sha256")


def _fill(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (size := connection.recv_into(rest)):
            raise EOFError("the connection was closed")
        rest = rest[size:]
    return buffer
