"""The folder of one run: its files and its lock."""

import contextlib
import errno
import fcntl
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.records.identity import UnitId
from ..plan.errors import PlanError

_RESERVED_FOR_RESULT = 128 * 1024
_LOG_FOLDERS = r"[^/]+(/attempt_[0-9]+(/[0-9]+)?)?"


class FolderInUse(PlanError):
    pass


def jobs_folder() -> Path:
    """Where run folders are made, and the list of jobs is kept."""
    import platformdirs

    return platformdirs.user_state_path("rankwarden") / "jobs"


def fallback_jobs_folder() -> Path:
    """Used instead of `jobs_folder` if the home folder is full, or not writable as in many containers."""
    return Path(os.environ.get("TMPDIR") or "/tmp") / f"rankwarden-{os.geteuid()}"


def file_name(text: str) -> str:
    return re.sub(r"[^\w.+@=-]", "_", text, flags=re.ASCII).lstrip(".-")[:80] or "_"


def is_our_log(path_in_logs: Path) -> bool:
    place = r"[^/]+/attempt_[0-9]+/[0-9]+/|attempt_[0-9]+/filtered_|\.(on_event|on_finish|template)/"
    log = r"std(out|err)\.log(\.[0-9]+)?"
    return re.fullmatch(rf"({place})({log}|\.{log}\.times|error\.json)", str(path_in_logs)) is not None


def _is_our_result(path: Path) -> bool:
    with open(path, "rb") as file:
        return re.match(rb'{\n  "version": [0-9]+,\n  "outcome"', file.read(64)) is not None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "events.jsonl"
        self.result = path / "result.json"
        self.health = path / "rank_health.jsonl"
        self.health_draft = path / ".rank_health.jsonl.draft"
        self.logs = path / "logs"
        self.lock = path / ".rankwarden.lock"
        self.socket = path / ".control.sock"
        self.draft = path / ".result.json.draft"

    def logs_of(self, unit: UnitId, attempt: int) -> Path:
        return self.logs / f"{file_name(unit.role)}/attempt_{attempt}/{unit.position}"

    def is_in_use(self) -> bool | None:
        """None where the file system has no locks."""
        try:
            with open(self.lock, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return {errno.EWOULDBLOCK: True, errno.ENOENT: False}.get(error.errno or 0)
        return False

    def read_result(self) -> dict[str, Any] | None:
        """None if there is none, or it is the job's own file."""
        with contextlib.suppress(OSError, ValueError):
            if _is_our_result(self.result):
                result: dict[str, Any] = json.loads(self.result.read_bytes())
                return result if all(result.get(key) for key in ("id", "name", "outcome", "started")) else None
        return None

    def write_result(self, result: Mapping[str, object]) -> None:
        """Writes atomically, into space reserved at the start, so that it works on a full disk."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(os.open(self.draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as draft:
            draft.write(json.dumps(result, indent=2).encode() + b"\n")
            draft.truncate()
            os.fsync(draft)
        if self.result.exists() and not _is_our_result(self.result):
            self.result.rename(self.result.with_name("result.job.json"))
        self.draft.replace(self.result)

    def take(self) -> None:
        """Lock the folder for the life of this process and its forks, and move an earlier run aside."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock()
        earlier = [path for path in (self.journal, self.result, self.health) if path.exists()]
        if self.journal in earlier:
            # The job may keep files of its own under logs/, such as the checkpoint that it will resume from.
            earlier += self._our_logs()
        if earlier:
            previous = self.path / "previous"
            taken = [int(entry.name) for entry in previous.glob("*") if entry.name.isdecimal()]
            target = previous / str(max(taken, default=0) + 1)
            target.mkdir(mode=0o700, parents=True)
            for path in earlier:
                os.renames(path, target / path.relative_to(self.path))

    def reserve(self) -> None:
        """Takes the space for the result. Raises OSError if the disk has no room for a run."""
        with open(os.open(self.draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as draft:
            self.logs.mkdir(mode=0o700, exist_ok=True)
            draft.write(b" " * _RESERVED_FOR_RESULT)

    def abandon(self) -> None:
        """Removes a new folder in which no job has run."""
        for remove in (self.draft.unlink, self.lock.unlink, self.logs.rmdir, self.path.rmdir):
            with contextlib.suppress(OSError):
                remove()

    def _our_logs(self) -> list[Path]:
        found = []
        for parent, folders, names in os.walk(self.logs):
            place = Path(parent).relative_to(self.logs)
            found += [self.logs / place / name for name in names if is_our_log(place / name)]
            # The job's own folders may be large, and none of ours is inside them.
            folders[:] = [name for name in folders if re.fullmatch(_LOG_FOLDERS, str(place / name))]
        return found

    def _lock(self) -> None:
        descriptor = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            try:
                # If a shared lock works, the holder is only `is_in_use()`, so wait.
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderInUse(f"--run-dir: a running job is using {self.path}") from None
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # Some cluster file systems have no locks.


def is_own_folder(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False
