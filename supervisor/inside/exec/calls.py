"""A launch that is a call inside a Python program. A child process serves it, and the program then goes on."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import patching
from . import DECLINED, EXEC_VARIABLE, LEFT_ALONE

#: torch's launcher replaces the program's handlers of the first four, and leaves the others.
_TAKEN_OVER = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON: tuple[int, ...] = (*_TAKEN_OVER, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
_NOT_FLAGS = ("training_script", "training_script_args")


class _Ended(NamedTuple):
    #: As a shell reports it.
    code: int
    #: Empty if there is no `result.json`.
    result: dict[str, Any]


def serve_torchrun(module: Any) -> None:
    """torchrun's `main`, `torch.distributed.launch` and Accelerate all end in this module's `run`."""
    original = module.run

    def run(args: Any) -> None:
        ended = _serve(_line_of(args, module.get_args_parser()), os.environ)
        if ended is None:
            original(args)
        elif ended.code:
            raise _torchs_error(ended, str(args.training_script))

    patching.replace(module, "run", run)


def serve_single_process(module: Any) -> None:
    """Accelerate starts a single process itself, with none of torchrun's variables."""
    original = module.simple_launcher

    def simple_launcher(args: Any) -> None:
        ended = None
        if not getattr(args, "mpirun_hostfile", None):
            command, environ = module.prepare_simple_launcher_cmd_env(args)
            script = args.training_script
            name = script if args.module else os.path.splitext(os.path.basename(script))[0]
            # These are for torchrun, which this launch does not use.
            environ = {key: value for key, value in environ.items() if not key.startswith("PET_")}
            # torchrun's line would make `$$` into `$`, and fill in `$local_rank`.
            arguments = [word.replace("$", "$$") for word in command[1:]]
            line = ["--framework=none", f"--name={name}", "--no-python", "--", command[0], "--", *arguments]
            ended = _serve(line, environ)
        if ended is None:
            original(args)
        elif ended.code:
            raise _exiting(subprocess.CalledProcessError, ended.code, ended.code, command)

    patching.replace(module, "simple_launcher", simple_launcher)


def _line_of(args: Any, parser: Any) -> list[str]:
    """The command line that gives these arguments."""
    flags = []
    for name, default in vars(parser.parse_args(["script"])).items():
        value, flag = getattr(args, name, default), "--" + name.replace("_", "-")
        if name in _NOT_FLAGS or value is None or value is False or str(value) == str(default):
            continue
        if isinstance(value, (list, tuple)):
            value = ",".join(str(item).replace(",", ",,") for item in value)
        flags.append(flag if value is True else f"{flag}={value}")
    arguments = list(map(str, args.training_script_args))
    if not getattr(args, "use_env", True):
        spelling = "--local_rank" if str(sys.modules["torch"].__version__).startswith("1.") else "--local-rank"
        arguments.insert(0, spelling + "=${local_rank}")
    return [*flags, "--", str(args.training_script), "--", *arguments]


def _serve(line: Sequence[str], environ: Mapping[str, str]) -> _Ended | None:
    """None if the original launcher is to run."""
    if EXEC_VARIABLE not in environ:
        return None
    command = json.loads(environ[EXEC_VARIABLE])["command"]
    ours, theirs = os.pipe()
    with open(ours, "rb") as answers:
        try:
            # In a session of its own, so that a signal to our process group does not reach it twice.
            child = subprocess.Popen(
                [*command, sys.executable, f"answer={theirs}", *line],
                env=environ,
                pass_fds=[theirs],
                start_new_session=True,
            )
        except OSError as error:
            print(f"{LEFT_ALONE}cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return None
        finally:
            os.close(theirs)
        with _signals_passed_to(child):
            answer, status = answers.read(), child.wait()
    if answer == DECLINED:
        return None
    result = {}
    with contextlib.suppress(OSError, ValueError), open(answer, "rb") as file:
        result = json.load(file)
    return _Ended(128 - status if status < 0 else status, result)


@contextlib.contextmanager
def _signals_passed_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    earlier: dict[int, Any] = {}

    def pass_on(signum: int, frame: object) -> None:
        child.send_signal(signum)
        if signum not in _TAKEN_OVER and callable(earlier.get(signum)):
            earlier[signum](signum, frame)

    if threading.current_thread() is threading.main_thread():
        for signum in _PASSED_ON:
            if signal.getsignal(signum) not in (signal.SIG_IGN, None):
                earlier[signum] = signal.signal(signum, pass_on)
    try:
        yield
    except BaseException:
        # From another of the program's handlers, such as an alarm's. The job must not outlive the call.
        child.terminate()
        child.wait()
        raise
    finally:
        for signum, handler in earlier.items():
            signal.signal(signum, handler)


def _torchs_error(ended: _Ended, script: str) -> BaseException:
    """What torchrun's `run` raises, since its callers catch that."""
    package = "torch.distributed.elastic.multiprocessing"
    api, errors = sys.modules[f"{package}.api"], sys.modules[f"{package}.errors"]
    if ended.result.get("outcome") in ("stopped", "preempted") and ended.code - 128 in set(signal.Signals):
        signum = signal.Signals(ended.code - 128)
        return _exiting(api.SignalException, ended.code, f"the job was stopped by {signum.name}", signum)
    culprit = ended.result.get("culprit") or {}
    rank = culprit.get("rank") or 0
    failure = errors.ProcessFailure(local_rank=rank, pid=culprit.get("pid") or 0, exitcode=ended.code, error_file="")
    failure.message = culprit.get("message", failure.message)
    return _exiting(errors.ChildFailedError, ended.code, script, {rank: failure})


def _exiting(kind: type[Exception], code: int, *arguments: object) -> BaseException:
    """An error that is also a SystemExit. Uncaught, it gives the job's status and adds no traceback to its report."""
    error: SystemExit = type(kind.__name__, (kind, SystemExit), {"__module__": kind.__module__})(*arguments)
    error.code = code
    return error
