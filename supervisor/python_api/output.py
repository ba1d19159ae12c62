"""Getting the job's output to the caller's `sys.stdout` and `sys.stderr`."""

import codecs
import contextlib
import os
import subprocess
from typing import TextIO

#: No less than a pipe holds, so that one read empties it.
_READ_SIZE = 2**20


class Relay:
    """For a stream that is not the process's own, such as a notebook's cell or pytest's capture."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.pipe, self.jobs_end = os.pipe()
        os.set_blocking(self.pipe, False)

    def pass_on(self) -> bool:
        """Returns False once the job has closed its end."""
        try:
            data = os.read(self.pipe, _READ_SIZE)
        except BlockingIOError:
            return True
        # A stream that has been closed or is broken must not hold up the job. The logs have it all.
        with contextlib.suppress(Exception):
            if text := self._decoder.decode(data, final=not data):
                self._write(text)
                self._stream.flush()
        return bool(data)

    def _write(self, text: str) -> None:
        try:
            self._stream.write(text)
        except UnicodeEncodeError as error:
            self._stream.write(text.encode(error.encoding, errors="replace").decode(error.encoding))


def descriptor_for(stream: TextIO | None, original: TextIO | None, relays: list[Relay]) -> int:
    """Where the job is to write. If that needs a relay, it is added to `relays`."""
    if stream is None or getattr(stream, "closed", False):
        return subprocess.DEVNULL
    if stream is original:
        with contextlib.suppress(OSError):
            stream.flush()
        return stream.fileno()
    relays.append(Relay(stream))
    return relays[-1].jobs_end
