"""What a script's ranks imported in earlier runs. The template reads it, and we write it."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping

from ..output.writer import Writer

_MOST_MODULES = 20_000
_KEPT_DAYS = 90


class ImportCache:
    def __init__(self, identity: object, disk: Writer) -> None:
        import platformdirs

        name = hashlib.sha256(repr(identity).encode(errors="replace")).hexdigest()[:24]
        self.path = platformdirs.user_cache_path("rankwarden") / "imports" / f"{name}.json"
        self._disk = disk
        self._fingerprint = ""
        self._learned: dict[str, None] = {}
        self._rejected: dict[str, str] = {}

    def open(self, fingerprint: str, rejected: Mapping[str, str]) -> None:
        """Go on from what is stored, if the template has found the same environment."""
        if fingerprint != self._fingerprint:
            self._fingerprint, self._learned, self._rejected = fingerprint, {}, {}
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads(self.path.read_bytes())
                if stored["fingerprint"] == fingerprint:
                    self._learned, self._rejected = dict.fromkeys(stored["learned"]), dict(stored["rejected"])
        for part, reason in rejected.items():
            self.reject(part, reason)

    def learn(self, names: Iterable[str]) -> list[str]:
        """Returns those that are new."""
        new = [name for name in names if name not in self._learned][: _MOST_MODULES - len(self._learned)]
        if new:
            self._learned |= dict.fromkeys(new)
            self._save()
        return new

    def reject(self, part: str, reason: str) -> None:
        if part not in self._rejected:
            self._rejected[part] = reason
            self._save()

    def _save(self) -> None:
        content = {"fingerprint": self._fingerprint, "learned": list(self._learned), "rejected": self._rejected}
        self._disk.put(self._write, json.dumps(content).encode())

    def _write(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self.path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(content)
            draft.replace(self.path)
            for other in self.path.parent.iterdir():
                if other.stat().st_mtime < time.time() - _KEPT_DAYS * 86400:
                    other.unlink()
