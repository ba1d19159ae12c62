"""The reports of a script's imports, kept for its next run. The template reads them, and adds its findings."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Collection, Iterable, Sequence

import platformdirs

from ...hosts.registry import is_host_variable
from ...inside.channel import FUNCTION_VARIABLE
from ...system.spawn import Launch
from ..output.writer import Writer
from .eligibility import ARGUMENTS

#: Increase it when the format of a report or of the findings changes, or what may be preloaded.
_FORMAT = 3
_KEPT_DAYS, _KEPT_COMMANDS = 30, 50
#: Prefixes of variables that differ between runs, and do not affect imports.
_IRRELEVANT_PREFIXES = (
    *("RANKWARDEN_", "TORCHELASTIC_", "MASTER_", "SSH_", "XDG_SESSION_"),
    *("TMUX", "STY", "WINDOW", "HOSTNAME", "OLDPWD", "SHLVL", "_"),
)


class ImportCache:
    def __init__(self, launch: Launch, varying: Collection[str], preload: Sequence[str], disk: Writer) -> None:
        lasting = sorted(item for item in launch.env.items() if not (item[0] in varying or _is_irrelevant(item[0])))
        identity = (_FORMAT, launch.argv, os.path.abspath(launch.cwd or "."), lasting, ARGUMENTS in varying, preload)
        self.folder = platformdirs.user_cache_path("rankwarden") / "imports" / _digest(ascii(identity).encode())
        self._disk = disk
        self._kept: set[str] = set()

    def keep(self, reports: Iterable[bytes]) -> None:
        latest = {_digest(report): report for report in set(reports)}
        for name in latest.keys() - self._kept:
            self._disk.put(self._write, latest[name])
        self._kept = set(latest)

    def forget(self) -> None:
        self._disk.put(lambda _: shutil.rmtree(self.folder, ignore_errors=True))

    def _write(self, report: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self.folder / f".{os.getpid()}"
            draft.write_bytes(report)
            draft.replace(self.folder / _digest(report))
            by_age = sorted((other.stat().st_mtime, other) for other in self.folder.parent.iterdir())
            for position, (changed_at, other) in enumerate(reversed(by_age)):
                if position >= _KEPT_COMMANDS or changed_at < time.time() - _KEPT_DAYS * 86400:
                    shutil.rmtree(other) if other.is_dir() else other.unlink()


def _is_irrelevant(variable: str) -> bool:
    return variable != FUNCTION_VARIABLE and (variable.startswith(_IRRELEVANT_PREFIXES) or is_host_variable(variable))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
