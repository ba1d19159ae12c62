"""Native frames, from py-spy if it is installed."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ...core.records.stacks import Frame, Snapshot, Thread
from ...inside.patching import OUR_FOLDER

_TIMEOUT = 20.0


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def with_native_frames(snapshot: Snapshot, py_spy: str) -> Snapshot:
    """py-spy pauses the process briefly. If it may not attach, the snapshot is returned unchanged."""
    # py-spy gets native frames only by pausing the process itself, which fails if that is already paused.
    how = "--native" if snapshot.state == "running" else "--nonblocking"
    try:
        command = [py_spy, "dump", "--json", "--full-filenames", how, "--pid", str(snapshot.pid)]
        dump = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT).stdout)
        threads: list[Thread] = []
        for thread in sorted(dump, key=lambda thread: thread["os_thread_id"] != snapshot.pid):
            frames = [_frame(frame) for frame in reversed(thread["frames"])]
            python = [frame for frame in frames if frame.file.endswith(".py") or frame.file.startswith("<")]
            if not threads or (python and not python[0].file.startswith(OUR_FOLDER)):
                name = (thread["thread_name"] or "thread") if threads else "MainThread"
                threads.append(Thread(name, tuple(frame for frame in frames if not frame.file.startswith(OUR_FOLDER))))
    except (OSError, ValueError, LookupError, subprocess.SubprocessError):
        return snapshot
    return replace(snapshot, threads=tuple(threads) or snapshot.threads)


def _frame(found: Mapping[str, Any]) -> Frame:
    # A bare address differs from process to process, and would keep equal stacks apart.
    return Frame(found["filename"], found["line"], "?" if found["name"].startswith("0x") else found["name"])
