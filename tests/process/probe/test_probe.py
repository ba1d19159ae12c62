"""The probe does not change how a script behaves, except to make it exit cleanly."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from harness import wait_for
from rankwarden.inside.patching import OUR_FOLDER

OBSERVER = """
import sys
loaded = [name for name in ("json", "socket", "signal", "threading", "enum", "re") if name in sys.modules]
import atexit
hooks = atexit._ncallbacks()
import faulthandler, inspect, json, os, pickle, signal, threading
def described(function):
    try:
        signature = str(inspect.signature(function))
    except ValueError:
        signature = None
    try:
        function(1, 2, 3, x=4)
    except TypeError as error:
        kinds = inspect.isbuiltin(function), inspect.isfunction(function), hasattr(function, "__wrapped__")
        return kinds, signature, str(error), function.__doc__, function.__module__
functions = [sys.exit, sys.excepthook, atexit.register, atexit._clear, atexit._ncallbacks, threading._shutdown]
functions += [signal.set_wakeup_fd, signal._signal.signal, faulthandler.disable, faulthandler.is_enabled]
class Holder:
    leave = sys.exit
seen = {
    "loaded": loaded,
    "functions": [described(each) for each in functions],
    "interrupt": __import__("_thread").interrupt_main(signal.SIGTERM),
    "exit hooks": hooks,
    "handlers": [repr(signal.getsignal(each)) for each in sorted(signal.valid_signals())],
    "faulthandler": [faulthandler.is_enabled(), faulthandler.disable(), faulthandler.enable(), faulthandler.disable()],
    "path": sys.path,
    "sitecustomize": getattr(sys.modules.get("sitecustomize"), "__file__", None),
    "handler": repr(signal.getsignal(signal.SIGTERM)),
    "previous": repr(signal.signal(signal.SIGTERM, print)),
    "then": repr(signal.signal(signal.SIGTERM, signal.SIG_DFL)),
    "restored": repr(signal.getsignal(signal.SIGTERM)),
    "wakeup": signal.set_wakeup_fd(-1),
    "hook": sys.excepthook is sys.__excepthook__,
    "threads": [threading.active_count(), len(os.listdir("/proc/self/task"))],
    "first descriptor": os.open("/dev/null", os.O_RDONLY) < 10,
    "pickles": [pickle.dumps(each).hex() for each in (sys.exit, atexit.register)],
    "binds": Holder().leave is sys.exit,
}
print(json.dumps(seen))
try:
    signal.signal(999, print)
except ValueError as error:
    raise RuntimeError("wrapped") from error
"""


@pytest.mark.parametrize("env", [{}, {"PYTHONPATH": "site"}])
def test_a_script_sees_what_it_would_without_the_probe(lab, env):
    lab.file("site/sitecustomize.py", "print('customized')")
    script = lab.file("observer.py", OBSERVER)
    probed, plain = (lab.run(*flags, script, env=env) for flags in ([], ["--no-probe"]))
    assert probed.stdout == plain.stdout
    assert probed.stdout.startswith("customized") == bool(env)
    printed = probed.log(0, "stderr").read_text()
    if sys.version_info < (3, 11):
        # There a bare `raise` puts back the frames that the probe has taken out.
        printed = re.sub(rf'  File "{re.escape(OUR_FOLDER)}.*\n.*\n', "", printed)
    assert printed == plain.log(0, "stderr").read_text() == probed.culprit["traceback"]


def test_a_child_python_has_the_signals_and_functions_that_python_gave_it(lab):
    lab.file(
        "child.py",
        """
        import atexit, os, signal, sys, threading
        print([name for name in os.listdir("/proc/self/fd") if int(name) > 99])
        print([line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "SigCgt"))])
        print([type(each) for each in (sys.exit, atexit.register, signal.set_wakeup_fd, threading._shutdown)])
        raise KeyboardInterrupt
        """,
    )
    script = lab.script("print(subprocess.run([sys.executable, 'child.py']).returncode)")
    assert lab.run(script).stdout == lab.run("--no-probe", script).stdout


def test_a_child_python_that_imports_a_framework_shows_its_stack(lab):
    lab.file("jax.py", "")
    child = lab.script("import jax\ndef in_the_child(): mark('up'); idle()\nin_the_child()", "child.py")
    job = lab.start(lab.script(f"subprocess.run([sys.executable, {child!r}])"))
    lab.await_marks("up")
    assert "in_the_child" in lab.rankwarden("stacks").stdout
    job.signal(signal.SIGTERM).wait()


def test_an_uncaught_keyboard_interrupt_ends_a_rank_by_sigint(lab):
    job = lab.run(lab.file("job.py", "raise KeyboardInterrupt"))
    assert job.await_event("process_exited")["status"] == -signal.SIGINT


def test_a_script_may_run_or_clear_the_exit_hooks_and_go_on(lab):
    script = lab.script("""
        import atexit, rankwarden
        atexit.register(note, "early")
        atexit._run_exitfuncs()
        atexit._clear()
        rankwarden.on_shutdown(lambda: note("at the end"))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
    """)
    assert (lab.run(script).status, lab.notes) == (143, ["early", "at the end"])


def test_no_probe_loads_nothing(lab):
    script = lab.script("print(any('rankwarden_probe' in name for name in sys.modules), 'PYTHONPATH' in os.environ)")
    assert [lab.run(*flags, script).stdout for flags in ([], ["--no-probe"])] == ["True True\n", "False False\n"]


def other_python(version):
    installed = sorted(Path(sys.base_prefix).parent.glob(f"{version}.*/bin/python"))
    return installed[0] if installed else None


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.9", "3.13"])
def test_other_interpreters_under_a_shell(lab, version):
    """The probe runs on Python 3.9 and later, even with rankwarden not installed there. Older ones run without it."""
    if not (python := other_python(version)):
        pytest.skip(f"no Python {version} beside this one")
    modern = version in ("3.9", "3.13")
    lab.file("job.py", f"{'import rankwarden; rankwarden.heartbeat(7)' * modern}\nraise ValueError('bad batch')")
    job = lab.run("--no-python", "sh", "-c", f"{python} job.py 2>err; exit $?")
    assert (lab / "err").read_text().startswith("Traceback")
    assert job.culprit["message"] == ("ValueError: bad batch" if modern else "exited with code 1")


@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_a_with_block_that_swallowed_sigterm_is_closed_in_other_interpreters(lab, version):
    if not (python := other_python(version)):
        pytest.skip(f"no Python {version} beside this one")
    script = lab.script("""
        class Resource:
            def __enter__(self): pass
            def __exit__(self, *_): note("closed")
        with Resource():
            try:
                os.kill(os.getpid(), signal.SIGTERM); idle()
            except BaseException:
                pass
        note("went on")
    """)
    assert (lab.run("--no-python", python, script).status, lab.notes) == (143, ["closed"])


def test_an_exception_that_the_shell_or_a_fork_owns_is_not_the_ranks(lab):
    lab.script("""
        if os.fork() == 0:
            raise ValueError("in a fork")
        os.wait()
        subprocess.run([sys.executable, "-c", "1 / 0"])
    """)
    job = lab.run("--no-python", "sh", "-c", "python -c '1 / 0'; python job.py && exit 5")
    assert (job.status, job.culprit["cause"]) == (5, "exit")
    assert lab.run("job.py").status == 0


def test_the_scripts_own_excepthook_runs_and_the_exception_is_still_known(lab):
    job = lab.run(lab.script("sys.excepthook = lambda *_: print('mine'); raise KeyError('lost')"))
    assert (job.stdout, job.culprit["message"]) == ("mine\n", "KeyError: 'lost'")


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("status", [0, 7])
def test_the_status_that_an_excepthook_exits_with_stands(lab, status):
    script = lab.torch_script(f"""
        sys.excepthook = lambda *_: sys.exit({status})
        join()
        raise StopIteration("enough")
    """)
    job = lab.run(script)
    assert job.status == status
    assert not status or "StopIteration: enough" in job.culprit["message"]


def test_an_error_that_was_handled_is_no_failure_and_no_verdict(lab):
    script = lab.script("""
        import code, traceback
        code.InteractiveInterpreter().runsource("1 / 0")
        try:
            1 / 0
        except ZeroDivisionError:
            sys.excepthook(*sys.exc_info())
        sys.exit(sys.argv[1] or None)
    """)
    assert lab.run(script, "").status == 0
    job = lab.run(script, "no data set")
    assert (job.culprit["cause"], job.culprit["last_lines"][-1]) == ("exit", "no data set")


def test_a_script_that_closes_every_descriptor_is_unharmed(lab):
    script = lab.script("""
        import rankwarden
        rankwarden.heartbeat()
        os.closerange(3, 4096)
        with open("data", "w") as data:
            rankwarden.heartbeat()
            data.write("mine")
    """)
    job = lab.run(script)
    assert (job.status, (lab / "data").read_text(), job.log(0, "stderr").exists()) == (0, "mine", False)


def test_sigterm_runs_finally_and_atexit_with_the_whole_grace(lab):
    script = lab.script("""
        import atexit
        atexit.register(note, "atexit")
        try:
            mark("up", os.getpid())
            idle()
        finally:
            mark("unwinding")
            time.sleep(4)  # Longer than a process gets to begin unwinding.
            note("finally")
    """)
    job = lab.start(script)
    (pid,) = lab.await_marks("up")
    job.signal(signal.SIGTERM)
    lab.await_marks("unwinding")
    os.kill(int(pid), signal.SIGTERM)
    assert (job.wait().result["cut_short"], lab.notes) == ([], ["finally", "atexit"])
    assert not job.log(0, "stderr").exists()


BLOCK_IN_C = """
    import ctypes
    def block(library=ctypes.CDLL):
        libc, mutex = library(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)
"""


def await_blocked(pid):
    wait_for(lambda: "futex" in Path(f"/proc/{pid}/wchan").read_text(), "the process to block")


def test_one_that_cannot_begin_to_unwind_does_not_get_the_whole_grace(lab):
    job = lab.start("--grace", "1h", lab.script(BLOCK_IN_C + "\n    mark('up', os.getpid()); block()"))
    await_blocked(*lab.await_marks("up"))
    assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    assert "blocked in native code" in job.stderr


def test_with_a_handler_of_its_own_it_does(lab):
    job = lab.start("--grace", 4, lab.script(BLOCK_IN_C + "\n    on_term(print); mark('up', os.getpid()); block()"))
    await_blocked(*lab.await_marks("up"))
    job.signal(signal.SIGTERM).wait()
    assert [entry["event"] for entry in job.events("process_killed", "process_cannot_unwind")] == ["process_killed"]


def test_a_handler_that_restores_the_default_to_die_of_it_does(lab):
    script = lab.script("""
        def die(signum, frame):
            signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)
        signal.signal(signal.SIGTERM, die)
        os.kill(os.getpid(), signal.SIGTERM)
        idle()
    """)
    assert lab.run(script).await_event("process_exited")["status"] == -signal.SIGTERM


def test_children_still_die_of_terminate_at_once(lab):
    script = lab.script("""
        import multiprocessing
        def child():
            mark(f"up{os.getpid()}")
            idle()
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                process = multiprocessing.get_context(method).Process(target=child)
                process.start()
                await_mark(f"up{process.pid}")
                process.terminate()
                process.join()
                print(process.exitcode)
    """)
    assert lab.run(script).stdout == "-15\n-15\n"


def test_torch_compile_has_no_graph_break_from_the_probe(lab):
    script = lab.script("""
        import torch, rankwarden
        from torch._dynamo.utils import counters
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(backend="eager", fullgraph=True)
        def forward(inputs):
            rankwarden.heartbeat() if sys.argv[1:] else None
            return model(inputs).sum()

        step = torch.compile(optimizer.step, backend="eager")
        for _ in range(3):
            forward(torch.ones(2)).backward()
            step()
        print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
    """)
    probed, plain = lab.start(script, "heartbeat"), lab.start("--no-probe", script)
    assert (probed.wait().status, probed.stdout) == (0, plain.wait().stdout)


def test_a_fork_with_live_grpc_threads_gets_one_warning(lab):
    script = lab.script("""
        import grpc
        def fork():
            os.fork() or os._exit(0)
            os.wait()
        fork()
        mark(f"forked{RANK}")
        await_mark("go")
        channel = grpc.insecure_channel("127.0.0.1:1", [("grpc.enable_http_proxy", 0)])
        channel.subscribe(print, try_to_connect=True)
        while not any("event_engine" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")):
            time.sleep(0.01)
        fork(), fork()
        os._exit(0)
    """)
    job = lab.start("--nproc-per-node", 2, script)
    lab.await_marks("forked0", "forked1")
    assert "gRPC" not in job.stderr
    (lab / "go").touch()
    assert job.wait().stderr.count("forked with gRPC threads live") == 1


@pytest.mark.parametrize(
    "when",
    ["stop()", "sys.setprofile(lambda frame, *_: frame.f_back or stop())"],
    ids=["in site", "as the import of site ends"],
)
def test_sigterm_before_the_script_has_begun_ends_python_as_it_would_without_us(lab, when):
    stop = "def stop(): os.kill(os.getpid(), 15); time.sleep(60)"
    lab.file("site/sitecustomize.py", f"import os, sys, time\n{stop}\nif 'RANK' in os.environ: {when}")
    job = lab.run("--start=cold", lab.script("note('ran')"), env={"PYTHONPATH": str(lab / "site")})
    assert "Traceback" not in job.stderr
    assert (job.status, job.culprit["cause"], lab.notes) == (143, "signal", [])
