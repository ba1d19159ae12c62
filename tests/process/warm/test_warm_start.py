"""A warm rank behaves as a cold one does, or the job starts cold and says why."""

import gzip
import json
import os
import signal
import textwrap

import psutil
import pytest

from harness import as_ordinary_user, descendants, role, wait_for

OBSERVER = '''
"""Its docstring."""
import sys
loaded_early = [name for name in ("torch", "numpy", "sympy") if name in sys.modules]
import atexit, gc, importlib.util, json, logging, os, random, resource, signal, tempfile, threading, traceback, warnings
found = importlib.util.find_spec("torch")
still_hidden = "torch" not in sys.modules
variables_before = sorted(os.environ)
filters_before = len(warnings.filters)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import numpy
after_numpy = "torch" in sys.modules
import multiprocessing, pickle, psutil, torch
from torch import optim
import helper

def ours(name):
    return name.startswith(("RANKWARDEN_", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"))

class Pickled:
    pass

me = psutil.Process()
optim.SGD([torch.zeros(1)], lr=1)
status = dict(line.split(":") for line in open("/proc/self/status"))
seen = {
    "imports": [loaded_early, still_hidden, after_numpy],
    "origins": [found.origin, torch.__spec__.origin, type(torch.__loader__).__name__],
    "main": [__name__, __doc__, __file__, repr(__spec__ and __spec__.name), __package__],
    "globals": sorted(vars(sys.modules["__main__"])),
    "arguments": [sys.argv, sys.orig_argv, me.cmdline(), list(sys.flags)],
    "path": sys.path,
    "helper": helper.__file__,
    "stack": [frame.name for frame in traceback.extract_stack()],
    "variables": [variables_before, {name: value for name, value in os.environ.items() if not ours(name)}],
    "rank in /proc": me.environ()["RANK"],
    "filters": filters_before,
    "stdio": [(each.encoding, each.isatty(), each.write_through) for each in (sys.stdin, sys.stdout, sys.stderr)],
    "signals": [status["SigBlk"], status["SigIgn"], *(repr(signal.getsignal(each)) for each in range(1, 32))],
    "process": [os.getsid(0) == os.getpid(), sorted(os.sched_getaffinity(0))],
    "limit": resource.getrlimit(resource.RLIMIT_NOFILE),
    "descriptors": me.num_fds(),
    "threads": [threading.active_count(), threading.main_thread().native_id == os.getpid(), torch.get_num_threads()],
    "gc": gc.isenabled(),
    "pickle": type(pickle.loads(pickle.dumps(Pickled()))) is Pickled,
    "multiprocessing": [multiprocessing.current_process().name, multiprocessing.get_start_method(allow_none=True)],
    "logging": logging.getLogger().handlers == [],
    "temporary": tempfile.gettempdir(),
}
draws = [random.random(), numpy.random.rand(), torch.rand(1).item(), multiprocessing.current_process().authkey.hex()]
torch.manual_seed(1)
seen["seeded"] = torch.rand(1).item()
print(json.dumps({"rank": os.environ["RANK"], "seen": seen, "draws": draws}))

class Last:
    def __del__(self, write=os.write):
        write(2, b"finalized\\n")
last = Last()
atexit.register(print, "atexit", file=sys.stderr)
'''


def starts(job):
    return [entry["start"] for entry in job.events("process_started")]


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("target", [["code/observer.py"], ["-m", "observer"]], ids=["script", "module"])
def test_a_warm_rank_observes_what_a_cold_one_does(lab, target):
    lab.file("code/observer.py", OBSERVER)
    lab.file("code/helper.py", "")
    options = {"cwd": lab / "code" if "-m" in target else lab.folder, "prefix": ["prlimit", "--nofile=1000:"]}
    words = ["--nproc-per-node", 2, *target, "--seed=1", ""]
    cold = lab.run(*words, **options)
    warm = lab.start(*words, **options)
    assert (warm.wait().status, cold.wait().status, starts(warm), starts(cold)) == (0, 0, ["warm"] * 2, ["cold"] * 2)
    warm_ranks, cold_ranks = (
        sorted(map(json.loads, job.stdout.splitlines()), key=lambda each: each["rank"]) for job in (warm, cold)
    )
    for warm_rank, cold_rank in zip(warm_ranks, cold_ranks, strict=True):
        for subject, seen in cold_rank["seen"].items():
            assert warm_rank["seen"][subject] == seen, subject
    assert all(one != other for one, other in zip(*(each["draws"] for each in warm_ranks), strict=True))
    assert warm.log(1, "stderr").read_text() == cold.log(1, "stderr").read_text() == "atexit\nfinalized\n"


def test_tracebacks_and_syntax_errors_are_pythons_own(lab):
    script = lab.script("import torch\ntorch.ones(2) @ torch.ones(3)")
    warm, cold = (lab.start("--start", start, script) for start in ("warm", "cold"))
    assert warm.wait().log(0, "stderr").read_text() == cold.wait().log(0, "stderr").read_text()
    assert lab.run(lab.script("import torch\nprint(")).culprit["message"].startswith("SyntaxError")


def test_a_script_that_does_something_first_starts_cold_once_and_says_why(lab, library):
    library("import os; LEVEL = os.environ.get('LEVEL')", "timm")
    script = lab.file("job.py", "import os\nos.environ['LEVEL'] = 'set'\nimport timm\nprint(timm.LEVEL)")
    first, second = lab.run(script), lab.run("--max-restarts=3", script)
    assert (first.stdout, second.stdout, starts(first), starts(second)) == ("set\n", "set\n", ["cold"], ["warm"])
    (line,) = (line for line in first.stderr.splitlines() if "starting cold" in line)
    assert "job.py:2 runs first" in line
    assert "starting cold" not in lab.run(lab.file("plain.py", "import json\nprint(1)")).stderr


SETS_LEVEL = """
    import os
    open("ran", "a", buffering=1).write("top\\n")
    if os.path.exists("switch") and os.environ["RANK"] == "0":
        os.environ["LEVEL"] = "switched"
    import timm
    print(os.environ["RANK"], timm.LEVEL, os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.fixture
def built_on_another(library):
    """A library that imports another. It cannot just be imported again, since it may have changed that one."""
    library("", "einops")
    library("import os, einops; LEVEL = os.environ.get('LEVEL')", "timm")


@pytest.mark.parametrize("flags", [[], ["--fatal-exit-codes=75", "--start=warm"]])
def test_after_a_mismatch_the_attempt_starts_again_for_free_and_it_is_remembered(lab, built_on_another, flags):
    script = lab.file("job.py", SETS_LEVEL)
    assert lab.run(*flags, script).stdout == "0 None 0\n"
    (lab / "switch").touch()
    second, third = lab.run(*flags, script), lab.run(*flags, script)
    assert (second.status, second.stdout, starts(second)) == (0, "0 switched 0\n", ["warm", "cold"])
    assert (second.result["attempts"], second.result["history"]) == (1, [])
    assert "it reads LEVEL" in second.stderr and "the top of the script runs twice" in second.stderr
    assert (third.stdout, len(starts(third)), (lab / "ran").read_text()) == ("0 switched 0\n", 1, "top\n" * 4)


@pytest.mark.parametrize("change", ["the script", "a module", "a settings file", "a variable", "an argument"])
def test_what_was_learnt_is_dropped_when_the_users_side_changes(lab, built_on_another, change):
    script = lab.file("job.py", "import mine\n" + textwrap.dedent(SETS_LEVEL))
    files = {"the script": script, "a module": lab.file("mine.py", "X = 1"), "a settings file": lab.file("a.yaml", "")}
    lab.run(script, "a.yaml")
    (lab / "switch").touch()
    if change in files:
        with open(files[change], "a") as file:
            file.write("# edited")
    job = lab.run(script, "a.yaml", *["more"] * (change == "an argument"), env={"MORE": "1"} if "var" in change else {})
    assert (job.stdout, starts(job)) == ("0 switched 0\n", ["cold"])


def test_a_library_that_is_upgraded_between_attempts_is_loaded_anew(lab, library):
    library("VERSION = 1", "timm")
    script = lab.file(
        "job.py",
        """
        import timm
        import os, sys, time
        print(timm.VERSION)
        open("up", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        sys.exit(timm.VERSION == 1)
        """,
    )
    job = lab.start("--max-restarts=1", script)
    lab.await_marks("up")
    library("VERSION = 22", "timm")
    (lab / "go").touch()
    assert (job.wait().status, job.stdout, starts(job)) == (0, "1\n22\n", ["warm"] * 2)


def test_a_damaged_cache_costs_only_time(lab, built_on_another):
    script = lab.file("job.py", SETS_LEVEL)
    for damage in (lambda data: data[: len(data) // 2], lambda data: b"{0", lambda data: os.urandom(99)):
        lab.run(script), lab.run(script)
        for path in (lab / "cache").glob("rankwarden/imports/*/*"):
            path.write_bytes(damage(path.read_bytes()))
        assert lab.run(script).stdout == "0 None 0\n"


def test_a_role_whose_failure_restarts_nothing_gets_no_hidden_layers(lab, built_on_another):
    lab.file("side.py", SETS_LEVEL)
    roles = [role("rank", "", command="python side.py", on_failure="restart-self")]
    lab.up(*roles).wait()
    (lab / "switch").touch()
    job = lab.up(*roles).wait()
    assert (job.status, job.events("warm_start_differs"), (lab / "ran").read_text()) == (0, [], "top\n" * 2)


@pytest.fixture
def library(lab):
    """Installs a made-up library, which needs no torch."""
    lab.env["PYTHONPATH"] = str(lab / "site-packages")
    return lambda code, name="library": lab.file(f"site-packages/{name}/__init__.py", code)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; rank = os.environ['RANK']", "it reads RANK when it is imported"),
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
            "starts threads",
        ),
        ("import socket; channel = socket.socket()", "it holds socket:"),
        ("import os; owner = os.getpid()", "asks for the process's id"),
        ("import random, secrets; token = secrets.token_hex()", "draws random bytes"),
        ("import mmap; counter = mmap.mmap(-1, 8)", "shared memory"),
        ("import uuid; run = uuid.uuid4()", "draws random bytes"),
        ("import random; run = random.Random().random()", "draws random numbers"),
        ("import random; random.seed(0)", "uses the global generator of random"),
        ("import tempfile; folder = tempfile.TemporaryDirectory()", "makes a temporary folder"),
    ],
)
@pytest.mark.parametrize("first", ["", "pass\n"], ids=["leading", "later"])
def test_a_library_that_a_fork_would_break_is_left_out(lab, library, code, reason, first):
    library(code)
    check = "import random, library, os\nprint(getattr(library, 'rank', os.environ['RANK']) == os.environ['RANK'])"
    script = lab.file("job.py", first + check)
    job = lab.run("--nproc-per-node", 2, "--preload", "library", script)
    assert (job.stdout, starts(job)) == ("True\nTrue\n", ["warm"] * 2)
    assert reason in job.stderr


COUNTS_IMPORTS = "import os\nwith open('imports', 'a') as file: file.write('.')\nos.environ['SET_BY_LIBRARY'] = '1'"


def test_imports_are_paid_once_and_an_edit_between_attempts_takes_effect(lab, library):
    library(COUNTS_IMPORTS)
    lab.file("mine.py", "WORD = 'before'")
    script = lab.script("""
        assert "SET_BY_LIBRARY" not in os.environ
        import library, mine
        note(mine.WORD + os.environ["SET_BY_LIBRARY"])
        mark(f"{ATTEMPT}{RANK}"), await_mark("00", "01")
        if (ATTEMPT, RANK) == (0, 0):
            (HERE / "mine.py").write_text("WORD = 'and after'")
            sys.exit(1)
    """)
    job = lab.run("--nproc-per-node", 2, "--max-restarts", 1, "--preload", "library", script)
    assert (job.status, lab.notes, (lab / "imports").read_text()) == (0, ["before1"] * 2 + ["and after1"] * 2, ".")


def test_a_module_that_a_library_makes_itself_does_not_come_with_the_next_one_that_it_imports(lab, library):
    """Cython's extensions do that."""
    library("import sys; sys.modules['made_up'] = type(sys)('made_up'); import colorsys")
    script = lab.script(
        "import colorsys; note('made_up' in sys.modules); import library; note('made_up' in sys.modules)"
    )
    assert (starts(lab.run("--start=warm", "--preload=library", script)), lab.notes) == (["warm"], ["False", "True"])


def test_the_users_own_modules_are_never_preloaded(lab, library):
    library("try:\n    import plugin\nexcept ImportError:\n    plugin = None")
    lab.file("plugin.py", COUNTS_IMPORTS)
    job = lab.run("--preload", "library", lab.script("import library; print(library.plugin is not None)"))
    assert (job.stdout, (lab / "imports").read_text()) == ("True\n", ".")
    assert "plugin.py, which is not an installed library" in job.stderr


def test_a_copy_that_the_script_puts_ahead_on_its_path_wins(lab, library):
    library("WHICH = 'installed'")
    lab.file("vendored/library.py", "WHICH = 'vendored'")
    job = lab.run(
        "--preload", "library", lab.script("sys.path.insert(0, 'vendored'); import library; print(library.WHICH)")
    )
    assert (job.stdout, starts(job)) == ("vendored\n", ["warm"])


def test_a_template_that_dies_is_replaced(lab, library):
    library("")
    job = lab.start("--max-restarts", 1, "--preload", "library", lab.script("await_mark('go'); sys.exit(1 - ATTEMPT)"))
    job.await_event("group_ready")
    os.kill(job.await_event("template_started")["pid"], signal.SIGKILL)
    job.await_event("template_ready", count=2)
    (lab / "go").touch()
    assert (job.wait().status, starts(job)) == (0, ["warm", "warm"])


@pytest.mark.parametrize("interruption", ["its death", "a stop"])
def test_while_the_template_imports(lab, library, interruption):
    library(
        "import os, time\n"
        "while 'RANKWARDEN_PROBE' not in os.environ:\n    open('importing', 'w').close(); time.sleep(1)"
    )
    job = lab.start("--preload", "library", lab.script("import library; mark('ran')"))
    lab.await_marks("importing")
    if interruption == "a stop":
        assert (job.signal(signal.SIGTERM).wait().result["outcome"], starts(job)) == ("stopped", [])
    else:
        os.kill(job.await_event("template_started")["pid"], signal.SIGKILL)
        assert (job.wait().status, starts(job)) == (0, ["cold"])
    assert (lab / "ran").exists() == (interruption == "its death")


def test_warm_ranks_are_contained_like_cold_ones(lab, library):
    library("")
    script = lab.script("os.fork() or idle(); mark('up', os.getpid()); idle()")
    job = lab.start("--no-cgroup", "--preload", "library", script, prefix=as_ordinary_user())
    rank = psutil.Process(int(lab.await_marks("up")[0]))
    assert (rank.ppid(), rank.cmdline()[-1], starts(job)) == (job.supervisor_pid, script, ["warm"])
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (job.supervisor_pid, job.pid):
            os.kill(pid, signum)
    wait_for(lambda: not descendants())


def test_roles_of_a_job_file_start_warm(lab, library):
    library("")
    shielded = role("sink", "print(signal.SIGTERM in signal.pthread_sigmask(0, [])); idle()", kind="sink")
    shielded[2].update(shield=True, stop_signal="INT", ready={"log": "True"})
    job = lab.up(
        shielded, role("rank", "print(os.environ['MINE'])", count=2, env={"MINE": "r${rank}"}), preload="library"
    )
    assert (job.wait().status, starts(job)) == (0, ["warm"] * 3)
    assert {"[rank:0] r0", "[rank:1] r1"} < set(job.stdout.splitlines())


def test_a_wrapper_starts_cold_or_with_warm_not_at_all(lab):
    wrapper = lab / "bin/python"
    lab.file("bin/python", '#!/bin/sh\nexec python3 "$@"')
    wrapper.chmod(0o755)
    auto, warm = (
        lab.run("--start", start, lab.script(""), env={"PYTHON_EXEC": str(wrapper)}) for start in ("auto", "warm")
    )
    assert (auto.status, warm.status) == (0, 126)
    assert all("is a wrapper" in job.stderr for job in (auto, warm))


def test_lazy_imports_are_learnt_in_the_first_attempt_and_remembered(lab, library):
    library("", "timm")
    lab.file("site-packages/timm/lazy.py", COUNTS_IMPORTS)
    script = lab.script("""
        import timm
        __import__("timm.lazy")
        mark(f"{ATTEMPT}{RANK}"), await_mark(*(f"{ATTEMPT}{rank}" for rank in range(3)))
        sys.exit(ATTEMPT < 2)
    """)

    def imports():
        lab.run("--nproc-per-node", 3, "--max-restarts", 2, "--max-backoff", 0, script)
        count = len((lab / "imports").read_text())
        for path in [lab / "imports", *lab.folder.glob("[0-2][0-2]")]:
            path.unlink()
        return count

    assert (imports(), imports()) == (3 + 1, 1)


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
    assert (job.status, starts(job), job.log(0, "stderr").exists()) == (0, ["warm"] * 4, False)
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
    assert (job.status, starts(job), job.log(0, "stderr").exists()) == (0, ["warm"] * 4, False)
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


def test_a_library_that_adds_packages_to_the_path_is_preloaded_once(lab, library):
    lab.file("site-packages/timm/vendor/extra-1.dist-info/METADATA", "")
    library(
        "import sys; sys.path.append(__path__[0] + '/vendor'); import importlib.metadata as m; m.entry_points()", "timm"
    )
    job = lab.run("--nproc-per-node=2", lab.file("job.py", "import timm"))
    assert (job.status, starts(job), len(job.events("template_ready"))) == (0, ["warm"] * 2, 1)


def test_an_import_that_a_function_makes_early_once_and_late_the_next_time_costs_no_attempt(lab, library):
    library("", "timm")
    library("import os, timm; LEVEL = os.environ.get('LEVEL')", "pandas")
    script = """
        import timm
        import os
        def level():
            import pandas
            return pandas.LEVEL
        if not os.path.exists("prepared"):
            open("prepared", "w").write(str(level()))
        print("hours of training")
        os.environ["LEVEL"] = "late"
        print(level())
    """
    runs = [lab.run(path).stdout for path in [lab.file("job.py", script)] * 2]
    assert runs == ["hours of training\nNone\n", "hours of training\nlate\n"]


PUTS_OFF_AN_IMPORT = """
    import einops, timm
    import atexit, multiprocessing, os, signal, sys, time, rankwarden
    def save(*_):
        import timm.io
        print("saved", flush=True)
    if not os.path.exists("watched"):
        open("watched", "w").close()
        save()
        sys.exit()
    print("trained", flush=True)
    {}
"""
CERTAIN, DOUBTFUL = "os.environ['LEVEL'] = 'late'; ", "sys.setrecursionlimit(2000); "
AWAITS_A_STOP = "signal.signal(15, lambda *_: (save(), sys.exit())); rankwarden.heartbeat(); time.sleep(999)"


@pytest.mark.parametrize(
    ("rest", "event", "runs"),
    [
        (CERTAIN + AWAITS_A_STOP, "warm_start_doubted", 1),
        (CERTAIN + "atexit.register(save)", "warm_start_doubted", 1),
        (DOUBTFUL + "rankwarden.heartbeat(); save()", "warm_start_doubted", 1),
        (CERTAIN + "rankwarden.heartbeat(); save()", "warm_start_differs", 2),
        ("child = multiprocessing.get_context('fork').Process(target=save); child.start(); child.join()", None, 1),
    ],
    ids=["in a stop", "in an exit hook", "a doubt after a step", "a difference after a step", "in a worker"],
)
def test_a_late_check_loses_no_checkpoint_and_repeats_no_work_on_a_guess(lab, library, rest, event, runs):
    library("", "einops"), library("", "timm")
    lab.file(
        "site-packages/timm/io.py", "import einops, os, sys; os.getenv('LEVEL'), sys.getrecursionlimit(), sys.stdin"
    )
    script = lab.file("job.py", PUTS_OFF_AN_IMPORT.format(rest))
    lab.run(script)
    job = lab.start(script)
    if AWAITS_A_STOP in rest:
        job.await_event("group_progressed")
        job.signal(signal.SIGTERM)
    assert job.wait().stdout == "trained\n" * runs + "saved\n"
    assert [each["event"] for each in job.events("warm_start_doubted", "warm_start_differs")] == [event] * bool(event)


def test_what_a_short_job_has_seen_is_kept_though_the_template_was_still_learning(lab, library):
    library(
        "import os, time\nwhile os.path.exists('slow') and b'template' in open('/proc/self/cmdline', 'rb').read():\n"
        "    open('learning', 'w').close(); time.sleep(0.01)",
        "timm",
    )
    script = lab.script("import timm, rankwarden; rankwarden.heartbeat(); await_mark('learning')")
    (lab / "slow").touch()
    assert starts(lab.run(script)) == ["cold"]
    (lab / "slow").unlink()
    assert starts(lab.run(script)) == ["warm"]


@pytest.mark.parametrize("first", ["", "pass"], ids=["leading", "later"])
def test_a_warning_about_an_import_names_the_scripts_line(lab, library, first):
    library("import warnings; warnings.warn('timm is old', DeprecationWarning, stacklevel=2)", "timm")
    script = lab.file("job.py", f"import os\n{first}\nimport timm")
    cold, *others = (lab.run(*flags, script).log(0, "stderr").read_text() for flags in (["--start=cold"], [], []))
    assert "job.py:3" in cold and others == [cold, cold]


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("first", ["", "pass"], ids=["leading", "later"])
def test_only_the_import_that_initializes_cuda_is_left_out(lab, library, first):
    # With no GPU, this stands for the mark that CUDA leaves on a process.
    library("import torch; torch.cuda._is_in_bad_fork = lambda: True", "timm")
    library("import sys; IS_PRELOADED = b'template' in open('/proc/self/cmdline', 'rb').read()", "einops")
    script = lab.file("job.py", f"{first}\nimport torch\nimport timm\nimport einops\nprint(einops.IS_PRELOADED)")
    lab.run(script)
    job = lab.run(script)
    assert (job.stdout, starts(job)) == ("True\n", ["warm"])
    assert [(each["library"], "initializes CUDA" in each["reason"]) for each in job.events("not_preloaded")] == [
        ("timm", True)
    ]


@pytest.mark.sweep
def test_many_imports_that_initialize_cuda_leave_torch_preloaded(lab, library):
    library("", "timm")
    names = [f"timm.part{number}" for number in range(12)]
    for name in names:
        lab.file(
            f"site-packages/{name.replace('.', '/')}.py", "import torch; torch.cuda._is_in_bad_fork = lambda: True"
        )
    script = lab.file("job.py", "import torch, timm\npass\n" + "".join(f"import {name}\n" for name in names))
    lab.run(script)
    job = lab.run(script)
    assert (job.status, starts(job)) == (0, ["warm"])
    assert {each["library"] for each in job.events("not_preloaded")} == set(names)


@pytest.mark.parametrize(
    ("variable", "start"),
    [("TRITON_DEBUG", "cold"), ("MKLDNN_VERBOSE", "cold"), ("TRITON_CACHE_DIR", "warm"), ("NCCL_DEBUG_FILE", "warm")],
)
def test_ranks_start_cold_if_they_differ_in_what_native_code_reads_as_it_loads(lab, library, variable, start):
    library("")
    job = lab.up(role("rank", "", count=2, env={variable: "${rank}"}), preload="library").wait()
    assert (job.status, starts(job)) == (0, [start] * 2)


def test_a_library_of_triton_kernels_sees_tritons_variables(lab, library):
    library("import ctypes; getenv = ctypes.CDLL(None).getenv", "triton")
    library("import triton; IS_INTERPRETED = bool(triton.getenv(b'TRITON_INTERPRET'))", "timm")
    script = "import os\nif os.path.exists('switch'): os.environ['TRITON_INTERPRET'] = '1'\nimport timm\n"
    path = lab.file("job.py", script + "print(timm.IS_INTERPRETED)")
    assert lab.run(path).stdout == "False\n"
    (lab / "switch").touch()
    assert lab.run(path).stdout == "True\n"
