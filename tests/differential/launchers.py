"""Runs one script under torchrun and under rankwarden, and collects everything that must be equal."""

import difflib
import gzip
import pprint
import re
import shutil
import subprocess
import tarfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from harness import PATIENCE, TORCHRUN

LIBRARIES = Path(__file__).with_name("site-packages")
#: Fails the first attempt, once every rank has come to its end.
FAIL_ONCE = """

import os as _os, signal as _signal, sys as _sys, time as _time
if _os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    _sys.stdout.flush()
    _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)
    _marks = _os.path.join(_os.path.dirname(__file__), "ended")
    _os.makedirs(_os.path.join(_marks, _os.environ["RANK"]), exist_ok=True)
    while len(_os.listdir(_marks)) < int(_os.environ["WORLD_SIZE"]):
        _time.sleep(0.01)
    raise SystemExit(1) if _os.environ["WORLD_SIZE"] == "1" else _os._exit(1)
"""


@dataclass
class Ending:
    status: int
    #: Each rank's lines that begin with SEEN, attempt by attempt.
    seen: dict
    files: dict
    #: The made-up libraries that were loaded in a rank.
    loaded_in_ranks: set = field(compare=False)
    job: object = field(compare=False, default=None)


class Comparison:
    """Runs torchrun and rankwarden at once, then rankwarden again with what its first run cached about imports."""

    def __init__(self, lab, source, flags=(), env=(), restart=True, files=(), target=("job.py",)):
        self._lab, self._env = lab, dict(env)
        if "timm" in source + str(files):
            self._env["PYTHONPATH"] = ":".join(filter(None, [self._env.get("PYTHONPATH"), str(LIBRARIES)]))
        self._flags = [*flags, *["--max-restarts=1"] * restart, "--log-dir=logs", "--redirects=1", *target]
        for side in ("theirs", "ours"):
            for name, text in {"job.py": source + FAIL_ONCE * restart, **dict(files)}.items():
                lab.file(f"{side}/job/{name}", text)

    def start_torchrun(self):
        with open(self._lab / "torchrun.err", "w") as stderr:
            return subprocess.Popen(
                [TORCHRUN, "--standalone", *self._flags],
                env=self._lab.env | self._environment("theirs") | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
                cwd=self._prepare("theirs"),
                stdin=subprocess.DEVNULL,
                stderr=stderr,
            )

    def torchrun(self, process):
        failed = process.wait(PATIENCE * 2)
        stderr = (self._lab / "torchrun.err").read_text()
        print(stderr[-3000:])
        # torchrun itself exits 1 for every failure.
        status = int(re.findall(r"exitcode *: (-?\d+)", stderr)[-1]) if failed else 0
        return self._ending("theirs", status if status >= 0 else 128 - status)

    def rankwarden(self, *flags):
        job = self._lab.run(*flags, *self._flags, cwd=self._prepare("ours"), env=self._environment("ours"))
        return self._ending("ours", job.status, job)

    def check(self, *flags):
        """Returns rankwarden's second run."""
        process = self.start_torchrun()
        first, second, theirs = self.rankwarden(*flags), self.rankwarden(*flags), self.torchrun(process)
        assert any(theirs.seen.values()) or theirs.files or theirs.status
        for ours in (first, second):
            assert_same(ours, theirs)
            assert not ours.job.events("warm_start_differs")
            assert "Exception ignored" not in ours.job.stderr
        return second

    def _environment(self, side):
        return self._env | {"IMPORT_LOG": str(self._lab / side / "imports")}

    def _prepare(self, side):
        folder = self._lab / side / "job"
        for name in ("out", "logs", "ended", "data"):
            shutil.rmtree(folder / name, ignore_errors=True)
        (folder / "out").mkdir()
        (self._lab / side / "imports").write_text("")
        return folder

    def _ending(self, side, status, job=None):
        folder = self._lab / side / "job"
        logs = sorted(folder.glob("logs/*/attempt_*/*/stdout.log"))
        seen = {log.parts[-3:-1]: [line for line in log.read_text().splitlines() if "SEEN" in line] for log in logs}
        files = {path.name: _contents(path) for path in (folder / "out").iterdir()}
        return Ending(status, seen, files, {*(self._lab / side / "imports").read_text().split()}, job)


def assert_same(ours, theirs):
    texts = [pprint.pformat([each.status, each.seen, each.files], width=100).splitlines() for each in (ours, theirs)]
    assert ours == theirs, "\n".join(difflib.unified_diff(*texts, "ours", "theirs", n=1, lineterm=""))


def _contents(path):
    """Unpacks archives, since their bytes include timestamps. A truncated archive raises."""
    if path.suffix == ".gz":
        return gzip.decompress(path.read_bytes())
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    if path.suffix == ".tar":
        with tarfile.open(path) as archive:
            return archive.getnames()
    return path.read_bytes()
