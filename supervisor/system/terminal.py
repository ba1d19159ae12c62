"""Pseudo-terminals, so that a process sees a terminal when its output is shown on one."""

import fcntl
import os
import struct
import termios


def size_of(descriptor: int) -> os.terminal_size:
    try:
        size = os.get_terminal_size(descriptor)
    except OSError:
        size = os.terminal_size((0, 0))
    return os.terminal_size((size.columns or 80, size.lines or 24))


def resize(descriptor: int, columns: int, lines: int) -> None:
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))


def open_pty() -> tuple[int, int]:
    """Our end and the process's end of a terminal that passes output on byte for byte."""
    ours, theirs = os.openpty()
    attributes = termios.tcgetattr(theirs)
    attributes[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, attributes)
    return ours, theirs


class TerminalModes:
    """Saves and restores the modes of the terminal on stdin. A rank killed at a prompt can leave echo off."""

    def __init__(self) -> None:
        self._saved = termios.tcgetattr(0) if self._in_foreground() else None

    def restore(self) -> None:
        try:
            if self._saved and self._in_foreground() and termios.tcgetattr(0) != self._saved:
                termios.tcsetattr(0, termios.TCSANOW, self._saved)
        except termios.error:
            pass

    @staticmethod
    def _in_foreground() -> bool:
        try:
            return os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return False
