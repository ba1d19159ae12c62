"""Keeping what the template prints as it imports, for each rank to print."""

from __future__ import annotations

import os
import sys

from ..stacks import anonymous_file


class OutputCapture:
    def __init__(self) -> None:
        self.terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
        self._real = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        self._taken = dict.fromkeys(self._real, 0)
        for descriptor in self._real:
            file = anonymous_file()
            os.dup2(file, descriptor)
            os.close(file)

    def take(self) -> list[tuple[int, bytes]]:
        """What has been written since the last call, with its descriptor."""
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream:
                stream.flush()
        found = []
        for descriptor, taken in self._taken.items():
            self._taken[descriptor] = size = os.fstat(descriptor).st_size
            if size > taken:
                found.append((descriptor, os.pread(descriptor, size - taken, taken)))
        return found

    def close(self) -> None:
        for descriptor, real in self._real.items():
            os.dup2(real, descriptor)
            os.close(real)
