"""The end of a warm rank that a restart waits for: it is quick, and loses nothing."""

import gzip
import signal

import pytest

SURVIVOR = """
    import timm
    import atexit, ctypes, gzip, os, sys, tempfile, time
    def note(text, os=os):
        os.write(1, text.encode() + b"\\n")
    class Uploader:
        def __del__(self):
            note("destructor")
    def rows():
        try:
            yield
        finally:
            note("generator")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        sys.exit()
    while os.environ["RANK"] == "1":
        os.path.exists("up") and os._exit(1)
        time.sleep(0.01)
    import rankwarden
    rankwarden.heartbeat()
    atexit.register(note, "atexit")
    uploader, reading, scratch = Uploader(), rows(), tempfile.NamedTemporaryFile(dir=".", prefix="scratch")
    next(reading)
    plain, packed = open("plain", "w"), gzip.open("packed", "wt")
    plain.write("kept"), packed.write("kept too")
    if sys.version_info >= (3, 12):
        packed.close()  # Python itself loses the end of a gzip file that is left open.
    {}
    open("up", "w").close()
    time.sleep(1000)
"""

AT_C_EXIT = """
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
getattr(libc, "__cxa_atexit")(libc.puts, ctypes.c_void_p(libc.strdup(b"full exit")), None)
"""

CLIENT = "import os\nclass Client:\n    def __del__(self, write=os.write): self.rows and write(1, b'sent\\n')\n"


@pytest.mark.parametrize(
    ("code", "more", "last"),
    [
        ("", "pass", []),
        ("", "timm.held = [uploader, reading, packed]", []),
        ("", "timm.hook = note", []),
        ("", "exec(" + repr(AT_C_EXIT) + ")", ["full exit"]),
        ("import ctypes" + AT_C_EXIT, "os.open('native', os.O_WRONLY | os.O_CREAT)", ["full exit"]),
        (CLIENT + "client = Client(); client.rows = 0", "timm.client.rows = 1", ["sent"]),
    ],
    ids=["its own", "held by a library", "globals held", "a C exit hook", "a native file", "a library's destructor"],
)
def test_a_survivor_of_a_restart_finalizes_everything(lab, library, code, more, last):
    library(code, "timm")
    job = lab.run("--nproc-per-node", 2, "--max-restarts", 1, lab.file("job.py", SURVIVOR.format(more)))
    assert (job.status, job.starts, job.log(0, "stderr").exists()) == (0, ["warm"] * 4, False)
    assert sorted(job.log(0).read_text().splitlines()) == sorted(["atexit", "destructor", "generator", *last])
    assert ((lab / "plain").read_text(), gzip.decompress((lab / "packed").read_bytes())) == ("kept", b"kept too")
    assert [entry["status"] for entry in job.events("process_exited")] == [1, 143, 0, 0]
    assert not list(lab.folder.glob("scratch*"))


def test_a_survivor_with_nothing_left_to_finalize_does_not_free_the_libraries(lab, library):
    library("import ctypes" + AT_C_EXIT, "timm")
    job = lab.run("--nproc-per-node", 2, "--max-restarts", 1, lab.file("job.py", SURVIVOR.format("pass")))
    assert "full exit" not in job.log(0).read_text()
    assert job.log(0, attempt=1).read_text() == "full exit\n"


def test_a_survivor_loses_no_buffered_output(lab, library):
    library("import sys; stdout = sys.stdout", "timm")
    late = "late = type('Late', (), {'__del__': lambda _: print('printed')})()"
    own = "timm.own = open(1, 'w', closefd=False); timm.own.write('own\\n')"
    script = lab.file("job.py", SURVIVOR.format(f"{late}; {own}"))
    job = lab.run("--nproc-per-node", 2, "--max-restarts", 1, "--no-python", "python", script)
    assert (job.status, job.starts, job.log(0, "stderr").exists()) == (0, ["warm"] * 4, False)
    assert sorted(job.log(0).read_text().splitlines()) == ["atexit", "destructor", "generator", "own", "printed"]


# It prints to stderr as the very last thing that Python does.
AT_PYTHONS_END = "import ctypes; ctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).malloc_stats)"

HOOK_THAT_EXITS = "leave = lambda: exec('raise SystemExit(7)'); sys.excepthook = lambda *_: leave()"


@pytest.mark.parametrize(
    ("more", "error", "status"),
    [
        ("pass", "ValueError", 1),
        ("pass", "KeyboardInterrupt", -signal.SIGINT),
        ("pass", "SystemExit(5)", 5),
        (HOOK_THAT_EXITS, "ValueError", 7),
    ],
    ids=["an error", "an interrupt", "an exit", "a hook that exits"],
)
def test_a_survivor_skips_pythons_last_work_only_if_its_status_is_certain(lab, library, more, error, status):
    library(AT_PYTHONS_END, "timm")
    script = SURVIVOR.format(f"{more}; import signal; signal.signal(15, lambda *_: exec('raise {error}'))")
    job = lab.run("--nproc-per-node", 2, "--max-restarts", 1, lab.file("job.py", script))
    assert [entry["status"] for entry in job.events("process_exited")] == [1, status, 0, 0]
    if more != HOOK_THAT_EXITS:  # Python then never frees the script's objects.
        assert sorted(job.log(0).read_text().splitlines()) == ["atexit", "destructor", "generator"]
        assert ((lab / "plain").read_text(), gzip.decompress((lab / "packed").read_bytes())) == ("kept", b"kept too")
    stderr = job.log(0, "stderr").read_text()
    assert ("Arena" in stderr, "Exception ignored" in stderr) == (status != 1, False)
