"""Runs a script's `check_*` functions, each in its own fork, and exits with 1 if any has failed.

The checks patch the interpreter, and have to run on Pythons without pytest or rankwarden. So `inside/` is
loaded as the probe loads it, from the folder that is the script's first argument.
"""

import os
import signal
import subprocess
import sys
import time
import traceback
from types import ModuleType

sys.modules["_rankwarden_probe"] = ModuleType("_rankwarden_probe")
sys.modules["_rankwarden_probe"].__path__ = [sys.argv[1]]


def run(namespace):
    checks = {name: check for name, check in namespace.items() if name.startswith("check_")}
    failed = [name for name, check in checks.items() if not passes_in_a_fork(check)]
    print(f"failed: {', '.join(failed)}" if failed else f"passed: {len(checks)}", flush=True)
    os._exit(bool(failed))


def passes_in_a_fork(check):
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        signal.alarm(60)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    # A check that fails may leave workers, which would keep our output open.
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    os.killpg(child, signal.SIGKILL)
    return os.waitpid(child, 0)[1] == 0


def record_calls(owner, name):
    """Patch a function. Returns the list to which each call's arguments are added."""
    original, calls = getattr(owner, name), []

    def recording(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, recording)
    return calls


def functions_called_by(action):
    """The file and name of every Python function that runs."""
    called = set()
    sys.setprofile(lambda frame, event, argument: called.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        action()
    finally:
        sys.setprofile(None)
    return called


def error_of(action):
    try:
        action()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def python(code):
    """Run code in a new Python that can import the probe's package."""
    start = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); import runner\n"
    command = [sys.executable, "-c", start + code, sys.argv[1]]
    return subprocess.run(command, capture_output=True, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def changed_names(namespace, action):
    before = dict(namespace)
    action()
    return {name for name, value in namespace.items() if before.get(name, before) is not value}
