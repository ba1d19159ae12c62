"""A warm rank behaves as a cold one does, or the job starts cold and says why."""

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


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("target", [["code/observer.py"], ["-m", "observer"]], ids=["script", "module"])
def test_a_warm_rank_observes_what_a_cold_one_does(lab, target):
    lab.file("code/observer.py", OBSERVER)
    lab.file("code/helper.py", "")
    options = {"cwd": lab / "code" if "-m" in target else lab.folder, "prefix": ["prlimit", "--nofile=1000:"]}
    words = ["--nproc-per-node", 2, *target, "--seed=1", ""]
    cold = lab.run(*words, **options)
    warm = lab.start(*words, **options)
    assert (warm.wait().status, cold.wait().status, warm.starts, cold.starts) == (0, 0, ["warm"] * 2, ["cold"] * 2)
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
    assert (first.stdout, second.stdout, first.starts, second.starts) == ("set\n", "set\n", ["cold"], ["warm"])
    (line,) = (line for line in first.stderr.splitlines() if "starting cold" in line)
    assert "job.py:2 runs first" in line
    assert "starting cold" not in lab.run(lab.file("plain.py", "import json\nprint(1)")).stderr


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
    assert (job.stdout, (lab / "imports").read_text()) == ("True\n", ".")
    assert "plugin.py, which is not an installed library" in job.stderr


def test_a_copy_that_the_script_puts_ahead_on_its_path_wins(lab, library):
    library("WHICH = 'installed'")
    lab.file("vendored/library.py", "WHICH = 'vendored'")
    job = lab.run(
        "--preload", "library", lab.script("sys.path.insert(0, 'vendored'); import library; print(library.WHICH)")
    )
    assert (job.stdout, job.starts) == ("vendored\n", ["warm"])


def test_a_template_that_dies_is_replaced(lab, library):
    library("")
    job = lab.start("--max-restarts", 1, "--preload", "library", lab.script("await_mark('go'); sys.exit(1 - ATTEMPT)"))
    job.await_event("group_ready")
    os.kill(job.await_event("template_started")["pid"], signal.SIGKILL)
    job.await_event("template_ready", count=2)
    (lab / "go").touch()
    assert (job.wait().status, job.starts) == (0, ["warm", "warm"])


@pytest.mark.parametrize("interruption", ["its death", "a stop"])
def test_while_the_template_imports(lab, library, interruption):
    library(
        "import os, time\n"
        "while 'RANKWARDEN_PROBE' not in os.environ:\n    open('importing', 'w').close(); time.sleep(1)"
    )
    job = lab.start("--preload", "library", lab.script("import library; mark('ran')"))
    lab.await_marks("importing")
    if interruption == "a stop":
        assert (job.signal(signal.SIGTERM).wait().result["outcome"], job.starts) == ("stopped", [])
    else:
        os.kill(job.await_event("template_started")["pid"], signal.SIGKILL)
        assert (job.wait().status, job.starts) == (0, ["cold"])
    assert (lab / "ran").exists() == (interruption == "its death")


def test_warm_ranks_are_contained_like_cold_ones(lab, library):
    library("")
    script = lab.script("os.fork() or idle(); mark('up', os.getpid()); idle()")
    job = lab.start("--no-cgroup", "--preload", "library", script, prefix=as_ordinary_user())
    rank = psutil.Process(int(lab.await_marks("up")[0]))
    assert (rank.ppid(), rank.cmdline()[-1], job.starts) == (job.supervisor_pid, script, ["warm"])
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
    assert (job.wait().status, job.starts) == (0, ["warm"] * 3)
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


def test_a_library_that_adds_packages_to_the_path_is_preloaded_once(lab, library):
    lab.file("site-packages/timm/vendor/extra-1.dist-info/METADATA", "")
    library(
        "import sys; sys.path.append(__path__[0] + '/vendor'); import importlib.metadata as m; m.entry_points()", "timm"
    )
    job = lab.run("--nproc-per-node=2", lab.file("job.py", "import timm"))
    assert (job.status, job.starts, len(job.events("template_ready"))) == (0, ["warm"] * 2, 1)


@pytest.mark.parametrize("first", ["", "pass"], ids=["leading", "later"])
def test_a_warning_about_an_import_names_the_scripts_line(lab, library, first):
    library("import warnings; warnings.warn('timm is old', DeprecationWarning, stacklevel=2)", "timm")
    script = lab.file("job.py", f"import os\n{first}\nimport timm")
    cold, *others = (lab.run(*flags, script).log(0, "stderr").read_text() for flags in (["--start=cold"], [], []))
    assert "job.py:3" in cold and others == [cold, cold]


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
