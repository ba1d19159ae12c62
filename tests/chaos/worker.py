"""The script of every process in a chaos job. It logs what it does, and any overlap or wrong stop order it sees.

Each process holds a shared lock on one file for its kind and one for its attempt, so any process can test the locks
to see which others are alive.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import random
import signal
import struct
import subprocess
import sys
import time

KINDS = ("sink", "rpc", "pool", "rank")
folder, kind, manner = sys.argv[1:4]
attempt, node = int(os.environ["RANKWARDEN_ATTEMPT"]), os.environ["CHAOS_NODE"]
STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
RAISE, STORM, FLOOD = (signal.SIGRTMIN + offset for offset in (10, 11, 12))
AWAITED = {*STOPS, RAISE, STORM, FLOOD, signal.SIGALRM}
signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)
signal.signal(signal.SIGUSR1, lambda *_: None)
supervisor, held = os.getppid(), []


def write(what, **details):
    entry = {"what": what, "pid": os.getpid(), "kind": kind, "attempt": attempt, "node": node, **details}
    with open(f"{folder}/ledger", "ab", buffering=0) as ledger:
        ledger.write(json.dumps(entry).encode() + b"\n")


def say(text):
    """Prints a line, and keeps a copy with which its log is compared."""
    line = f"{text} from {os.getpid()}\n".encode()
    os.write(1, line)
    with open(f"{folder}/said.{os.getpid()}", "ab", buffering=0) as copy:
        copy.write(line)


def hold():
    for name in (f"{kind}.{node}", f"attempt{attempt}" if kind != "sink" else "sinks"):
        held.append(os.open(f"{folder}/alive.{name}", os.O_RDWR | os.O_CREAT))
        fcntl.lockf(held[-1], fcntl.LOCK_SH)


def is_alive(name):
    with contextlib.suppress(FileNotFoundError), open(f"{folder}/alive.{name}", "r+") as file:
        answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0))
        return struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK
    return False


def leave_child(lifetime, deaf):
    """Starts a child that detaches as a daemon does."""
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            hold()
            signal.pthread_sigmask(signal.SIG_SETMASK, STOPS if deaf else [])
            time.sleep(lifetime)
        os._exit(0)
    os.wait()


def train(weights):
    weights["data"] = hashlib.sha256(weights["data"][:32] + random.randbytes(8)).digest() * 30_000


def keep_state():
    """Notes the step that it resumes from, and whether it has the same bits as a calm run would at that step."""
    import rankwarden

    random.seed(os.environ["RANK"])
    state = rankwarden.keep_state(weights=weights)
    resumed, calm = random.getstate(), {"data": b""}
    random.seed(os.environ["RANK"])
    for _ in range(state.step):
        train(calm)
    write("resumed", step=state.step, is_right=(weights, resumed) == (calm, random.getstate()))
    return state


hold()
if kind != "sink" and (older := [each for each in range(attempt) if is_alive(f"attempt{each}")]):
    write("overlap", older=older)
if manner in ("parent", "deaf parent"):
    leave_child(1000, deaf=manner == "deaf parent")
write("start", manner=manner, keeps_state=bool(sys.argv[4:]))
say("up")
ticks, weights = itertools.count(), {"data": b""}
state = sys.argv[4:] and keep_state()

while not (kind == "rank" and os.path.exists(f"{folder}/done")):
    # Not sigtimedwait, which returns rubbish if the process is frozen past its timeout.
    signal.setitimer(signal.ITIMER_REAL, 0.1 * (kind == "rank"))
    received = signal.sigwaitinfo(AWAITED)
    say(f"tick {next(ticks)}")
    if state and received.si_signo == signal.SIGALRM:
        train(weights)
        state.commit()
        write("committed", step=state.step)
    if received.si_signo == RAISE:
        raise RuntimeError("chaos")
    if received.si_signo == STORM:
        for number in range(60):
            leave_child(number % 3 * 500, deaf=number % 2)
    elif received.si_signo == FLOOD:
        subprocess.run("yes flood | head -c 8000000", shell=True, restore_signals=True)
    elif received.si_signo in STOPS and (received.si_pid == supervisor or kind == "rank"):
        # Only ranks act on a signal that is sent to every process. The other kinds behave as if shielded.
        later = KINDS[KINDS.index(kind) + 1 :] if received.si_pid == supervisor else ()
        write("stopping", before=[[each, n] for each in later for n in map(str, range(4)) if is_alive(f"{each}.{n}")])
        time.sleep({"slow": 0.1, "stubborn": 1000}.get(manner, 0))
        while manner == "lingering" and os.path.exists(f"{folder}/linger.{node}"):
            time.sleep(0.02)
        break
