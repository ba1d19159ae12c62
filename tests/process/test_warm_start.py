"""A warm rank equals a cold one, or it starts cold and says why."""

import gzip
import json
import os
import signal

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


@pytest.mark.parametrize("target", [["code/observer.py"], ["-m", "observer"]], ids=["script", "module"])
def test_a_warm_rank_observes_what_a_cold_one_does(lab, target):
    lab.file("code/observer.py", OBSERVER)
    lab.file("code/helper.py", "")
    options = {"cwd": lab / "code" if "-m" in target else lab.folder, "prefix": ["prlimit", "--nofile=1000:"]}
    warm, cold = (
        lab.start("--start", start, "--nproc-per-node", 2, *target, "--rank=${local_rank}", "", **options)
        for start in ("auto", "cold")
    )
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


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '2'", "sets OMP_NUM_THREADS before"),
        ("import settings; settings.apply()", "settings.py:4 may change the environment"),
    ],
)
def test_a_script_that_sets_a_variable_first_starts_cold_and_runs_once(lab, before, reason):
    lab.file(
        "settings.py", "import os\ndef apply():\n    for name in ['OMP_NUM_THREADS']:\n        os.environ[name] = '2'"
    )
    script = lab.script(f"note('ran'); {before}\nimport torch\nprint(torch.get_num_threads())")
    job = lab.run(script, env={"OMP_NUM_THREADS": "1"})
    assert (job.stdout, starts(job), lab.notes) == ("2\n", ["cold"], ["ran"])
    (line,) = (line for line in job.stderr.splitlines() if "starting cold" in line)
    assert reason in line


def test_a_variable_that_only_the_compiler_reads_keeps_just_that_out(lab):
    script = lab.script("""
        import torch
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        torch.optim.SGD([torch.zeros(1)], lr=1)
        print(torch._dynamo.config.verbose)
    """)
    job = lab.run(script)
    assert (job.stdout, starts(job)) == ("True\n", ["warm"])
    assert "not preloading torch.*: it reads TORCHDYNAMO_VERBOSE" in job.stderr


def test_a_change_that_reading_the_script_cannot_show_is_caught_and_remembered(lab):
    script = lab.script("vars(os)['environ']['OMP_NUM_THREADS'] = '2'\nimport torch\nprint(torch.get_num_threads())")
    first, second = (lab.run(script, env={"OMP_NUM_THREADS": "1"}) for _ in range(2))
    assert (first.stdout, second.stdout, starts(first), starts(second)) == ("2\n", "2\n", ["warm"], ["cold"])
    assert "changed OMP_NUM_THREADS after" in first.stderr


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
    ],
)
def test_a_library_that_a_fork_would_break_is_left_out(lab, library, code, reason):
    library(code)
    script = lab.script("import library; print(int(getattr(library, 'rank', RANK)) == RANK)")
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


def test_the_users_own_modules_are_never_preloaded(lab, library):
    library("try:\n    import plugin\nexcept ImportError:\n    plugin = None")
    lab.file("plugin.py", COUNTS_IMPORTS)
    job = lab.run("--preload", "library", lab.script("import library; print(library.plugin is not None)"))
    assert (job.stdout, starts(job), (lab / "imports").read_text()) == ("True\n", ["cold"], ".")
    assert "plugin.py takes the place of" in job.stderr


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


def test_lazy_imports_are_learned_and_remembered_until_the_packages_change(lab, library):
    library("", "scipy")
    lab.file("site-packages/scipy/lazy.py", COUNTS_IMPORTS)
    script = lab.script("""
        import scipy
        __import__("scipy.lazy")
        import rankwarden
        rankwarden.should_stop()  # So that a rank lives to report its imports.
        sys.exit(bool(sys.argv[1:]) and ATTEMPT < 2)
    """)
    flags = ["--nproc-per-node", 3, "--preload", "scipy", "--max-restarts", 2, "--max-backoff", 0]

    def imports():
        count = len((lab / "imports").read_text())
        (lab / "imports").unlink()
        return count

    lab.run(*flags, script, "restart")
    assert imports() <= 4
    lab.run(*flags, script)
    assert imports() == 1
    library("", "newly_installed")
    lab.run(*flags, script)
    assert imports() >= 3


def test_survivors_of_a_restart_clean_up_and_flush_but_skip_finalization(lab):
    script = lab.torch_script("""
        import atexit, ctypes, gzip, tempfile
        class Uploader:
            def __del__(self):
                note("destructor")
        def rows():
            try:
                yield
            finally:
                note("generator")
        if ATTEMPT:
            sys.exit()
        if RANK:
            await_mark("up")
            os._exit(1)
        uploader, reading, scratch = Uploader(), rows(), tempfile.NamedTemporaryFile(dir=HERE, prefix="scratch")
        next(reading)
        plain, packed = open("plain", "w"), gzip.open("packed", "wt")
        plain.write("kept"), packed.write("kept too")
        atexit.register(note, "atexit")
        native = sys.argv[1:] and os.open("native", os.O_WRONLY | os.O_CREAT)
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        getattr(libc, "__cxa_atexit")(libc.puts, ctypes.c_void_p(libc.strdup(b"full exit")), None)
        mark("up")
        idle()
    """)
    job = lab.run("--nproc-per-node", 2, "--max-restarts", 1, script)
    assert (job.status, sorted(lab.notes), job.stdout) == (0, ["atexit", "destructor", "generator"], "")
    assert ((lab / "plain").read_text(), gzip.decompress((lab / "packed").read_bytes())) == ("kept", b"kept too")
    assert not list(lab.folder.glob("scratch*"))
    (lab / "up").unlink()
    assert lab.run("--nproc-per-node", 2, "--max-restarts", 1, script, "with a native file").stdout == "full exit\n"
