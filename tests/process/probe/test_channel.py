"""The probe's messages reach the supervisor, and no segment is deleted if a message may have been lost."""

import os
import signal
import textwrap
from pathlib import Path

import pytest

from harness import alive, wait_for

SEGMENTS = """
    import resource, socket, threading
    from multiprocessing import resource_tracker
    from multiprocessing.shared_memory import SharedMemory

    def make(name):
        SharedMemory(f"{HERE.name}-{name}", create=True, size=1).close()

    def release(name):
        resource_tracker.unregister(f"/{HERE.name}-{name}", "shared_memory")

    def keep(names):
        for name in names:
            make(name)
            release(name)

    def in_a_fork(action):
        if not (pid := os.fork()):
            action()
            os._exit(0)
        os.waitpid(pid, 0)

    def kill_the_tracker():
        os.kill(resource_tracker._resource_tracker._pid, signal.SIGKILL)

    def die():
        kill_the_tracker()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def script_of(lab, *parts):
    return lab.script("\n".join(map(textwrap.dedent, (SEGMENTS, *parts))))


@pytest.fixture
def left(lab):
    def paths():
        return list(Path("/dev/shm").glob(f"{lab.folder.name}-*"))

    yield lambda: {path.name.removeprefix(f"{lab.folder.name}-") for path in paths()}
    for path in paths():
        path.unlink()


def run_unheard(lab, before, meanwhile, prefix=()):
    """The supervisor is suspended from the end of `before` until the rank has gone."""
    script = script_of(lab, before, "mark('up', os.getpid()); await_mark('go')", meanwhile)
    job = lab.start(script, prefix=prefix)
    (rank,) = lab.await_marks("up")
    supervisor = job.supervisor_pid
    os.kill(supervisor, signal.SIGSTOP)
    try:
        (lab / "go").touch()
        wait_for(lambda: not alive(rank), "the rank to end without its supervisor")
    finally:
        os.kill(supervisor, signal.SIGCONT)
    return job.wait()


def test_none_of_many_unregistered_segments_is_deleted(lab, left):
    script = script_of(lab, "keep(f'{RANK}.{number}' for number in range(1000))")
    assert (lab.run("--nproc-per-node", 8, script).status, len(left())) == (0, 8000)


@pytest.mark.parametrize(
    "way",
    [
        "release('kept')",
        "in_a_fork(lambda: release('kept'))",
        "resource_tracker._resource_tracker.unregister(f'/{HERE.name}-kept', 'shared_memory')",
        "signal.signal(signal.SIGUSR1, lambda *_: release('kept')); signal.raise_signal(signal.SIGUSR1)",
        "os.closerange(100, 2000); release('kept')",
        "signal.signal(10, lambda *_: 0); [signal.raise_signal(10) for _ in range(999)]; release('kept')",
    ],
    ids=["plain", "fork", "method", "handler", "closed", "after many signals"],
)
def test_a_suspended_supervisor_holds_nobody_up_and_misses_nothing(lab, left, way):
    flood = """
        threads = [threading.Thread(target=keep, args=([f"{n}.{i}" for i in range(200)],)) for n in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
    """
    meanwhile = f"{textwrap.dedent(flood)}\n{way}\nmake('leaked'); die()"
    run_unheard(lab, "socket.setdefaulttimeout(1000); make('kept')", meanwhile)
    assert (len(left()), left() & {"kept", "leaked"}) == (801, {"kept"})
    assert not Path(f"/dev/shm/{lab.folder.name}-kept").stat().st_mode & 0o1000


def test_a_release_that_cannot_be_sent_still_holds(lab, left):
    script = """
        make("kept"), make("leaked")
        os.closerange(100, 2000)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        release("kept")
        die()
    """
    lab.run(script_of(lab, script))
    assert left() == {"kept"}


def test_so_does_one_from_a_process_that_finds_the_backlog_full(lab, left):
    launcher = (
        "import runpy, socket, sys; socket.SOMAXCONN = 1; del sys.argv[0]; runpy.run_path(sys.argv[0], {}, '__main__')"
    )
    meanwhile = """
        in_a_fork(int), in_a_fork(int)
        in_a_fork(lambda: release("kept"))
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        die()
    """
    run_unheard(lab, "make('kept'), make('leaked')", meanwhile, prefix=["python", "-c", launcher])
    assert left() == {"kept"}


def test_so_does_one_from_a_destructor_at_exit(lab, left):
    script = """
        class Keeper:
            def __del__(self, release=resource_tracker.unregister, name=f"/{HERE.name}-kept"):
                release(name, "shared_memory")
        make("kept")
        keeper = Keeper()
        sys.exit(3)
    """
    assert (lab.run("--start=cold", script_of(lab, script)).status, left()) == (3, {"kept"})


def test_what_outlasts_a_clean_finish_is_left(lab, left):
    assert (lab.run(script_of(lab, "make('kept'); kill_the_tracker()")).status, left()) == (0, {"kept"})


def test_last_words_arrive_behind_a_flood(lab, left):
    job = run_unheard(lab, "", "keep(range(500)); sys.stderr = open(os.devnull, 'w'); raise KeyError('the cause')")
    assert job.culprit["message"] == "KeyError: 'the cause'"


def test_so_does_the_news_of_a_sigterm(lab, left):
    script = """
        import ctypes
        mark("up"); await_mark("go")
        keep(range(500))
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        mark("blocked", os.getpid())
        libc.pthread_mutex_lock(mutex)
    """
    job = lab.start(script_of(lab, script))
    lab.await_marks("up")
    os.kill(supervisor := job.supervisor_pid, signal.SIGSTOP)
    (lab / "go").touch()
    rank = int(lab.await_marks("blocked")[0])
    wait_for(lambda: "futex" in Path(f"/proc/{rank}/wchan").read_text())
    os.kill(rank, signal.SIGTERM)
    wait_for(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{rank}/status").read_text())
    os.kill(supervisor, signal.SIGCONT)
    wait_for(lambda: job.events("process_cannot_unwind"), timeout=15)
    job.wait()


def test_progress_is_still_heard_after_the_script_closes_our_descriptors(lab):
    script = lab.script("""
        import rankwarden
        for number in range(60):
            if number == 10:
                os.closerange(3, 2000)
            rankwarden.heartbeat()
            time.sleep(0.05)
    """)
    job = lab.run("--hang-timeout", 1, script)
    assert (job.status, job.await_event("process_exited")["step"]) == (0, 60)
