"""Nothing outlives the job, and nothing outside it is touched."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness import RANKWARDEN, alive, as_ordinary_user, descendants, require, require_root, wait_for
from rankwarden.system.cgroup import own_cgroup

FAMILY = """
    def detach():
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                os.closerange(0, 65536)
                mark(f"detached{RANK}", os.getpid())
                os.execve("/bin/sleep", ["detached-helper", "1000"], {})
            os._exit(0)
        os.wait()
        await_mark(f"detached{RANK}")

    def fork_worker():
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            mark(f"worker{RANK}", os.getpid())
            idle()
        await_mark(f"worker{RANK}")
"""
WHOLE_FAMILY = FAMILY + "\n    detach(); fork_worker(); mark(f'rank{RANK}', os.getpid()); idle()"


@pytest.fixture(params=["root", "root without a cgroup", "ordinary user"])
def identity(request):
    """Keyword arguments and flags that start a job in each of the settings that containment has to work in."""
    if request.param == "ordinary user":
        return {"prefix": as_ordinary_user()}, []
    require_root()
    return {}, ["--no-cgroup"] if "without" in request.param else []


def require_cgroup():
    require(own_cgroup() and os.access(own_cgroup(), os.W_OK), "a writable cgroup v2")


def test_workers_of_a_killed_rank_release_their_lock_before_the_next_attempt(lab, identity):
    script = lab.script("""
        import fcntl
        lock = open(HERE / "gpu", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if ATTEMPT == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for _ in range(2):
                if os.fork() == 0:
                    idle()
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    options, flags = identity
    job = lab.run(*flags, "--max-restarts", 1, "--grace", "300ms", script, **options)
    assert (job.status, job.result["attempts"]) == (0, 2)
    assert job.result["history"][0]["culprit"]["cause"] == "signal"
    assert len(job.result["cut_short"]) == 2


@pytest.mark.parametrize("victim", ["guardian", "supervisor"])
def test_sigkill_to_either_of_our_processes_takes_the_whole_tree(lab, identity, victim):
    options, flags = identity
    job = lab.start(*flags, "--nproc-per-node", 2, "--grace", "1h", lab.script(WHOLE_FAMILY), **options)
    lab.await_marks("rank0", "rank1")
    started = job.await_event("job_started")
    os.kill(started[f"{victim}_pid"], signal.SIGKILL)
    wait_for(lambda: not descendants(), "the tree to go")
    assert job.wait().result["exit_code"] == 137
    assert job.result["outcome"] == ("failed" if victim == "supervisor" else "stopped")
    assert "Traceback" not in job.stderr
    assert not (started["cgroup"] and Path(started["cgroup"]).exists())


def test_a_frozen_supervisor_still_clears_up_after_its_guardian(lab):
    job = lab.start("--no-cgroup", lab.script(WHOLE_FAMILY))
    lab.await_marks("rank0")
    os.kill(job.supervisor_pid, signal.SIGSTOP)
    job.signal(signal.SIGKILL).wait()
    wait_for(lambda: not descendants(), "the tree to go")
    assert job.events("guardian_lost")


def kill_both(job):
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        os.kill(job.supervisor_pid, signum)
        os.kill(job.pid, signum)
    job.wait()


def test_ranks_and_their_workers_die_even_when_both_of_ours_are_killed_at_once(lab):
    script = lab.script(FAMILY + "\n    fork_worker(); mark('rank0', os.getpid()); idle()")
    job = lab.start("--no-cgroup", script, prefix=as_ordinary_user())
    pids = lab.await_marks("rank0", "worker0")
    assert all(map(alive, pids))
    kill_both(job)
    wait_for(lambda: not descendants(), "the tree to go")


def test_with_a_cgroup_so_does_a_detached_grandchild(lab):
    require_cgroup()
    job = lab.start(lab.script(WHOLE_FAMILY))
    lab.await_marks("rank0")
    started = job.await_event("job_started")
    assert started["containment"] == "cgroup"
    kill_both(job)
    wait_for(lambda: not descendants(), "the tree to go")
    assert not Path(started["cgroup"]).exists()


def test_an_ordinary_user_gets_a_cgroup_where_one_is_delegated(lab):
    require_root()
    require_cgroup()
    delegated = Path(own_cgroup(), lab.folder.name)
    delegated.mkdir()
    try:
        lab.call("chown", "-R", "nobody", delegated, check=True)
        enter = ["sh", "-c", f'echo $$ >{shlex.quote(str(delegated))}/cgroup.procs && exec "$@"', "sh"]
        job = lab.run("--no-python", "true", prefix=[*enter, *as_ordinary_user()])
        assert Path(job.await_event("job_started")["cgroup"]).parent == delegated
    finally:
        delegated.rmdir()


def test_a_detached_helper_is_given_time_then_killed_and_named(lab, identity):
    options, flags = identity
    job = lab.run(*flags, "--grace", "1.2s", lab.script(FAMILY + "\n    detach()"), **options)
    helper = int((lab / "detached0").read_text())
    assert (job.status, job.result["outcome"]) == (0, "completed")
    assert "waiting up to 1.2 s" in job.stderr
    assert f"pid {helper} (detached-helper 1000)" in job.stderr.split("completed")[1]
    assert [each["pid"] for each in job.result["cut_short"]] == [helper]


def test_what_a_finished_rank_left_may_end_by_itself(lab):
    script = lab.script("""
        if os.fork() == 0:
            await_mark("go")
            mark("uploaded")
    """)
    job = lab.start(script)
    job.await_event("leftovers_lingering")
    (lab / "go").touch()
    assert job.wait().status == 0
    assert (lab / "uploaded").exists()
    assert job.result["leftovers"] == []


def test_a_fork_storm_is_cleared(lab, identity):
    script = lab.script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for _ in range(3):
            if os.fork() == 0:
                for generation in range(20_000):
                    if os.fork():
                        os._exit(0)
                    os.setsid()
                    if generation == 20:
                        mark("storm")
                    time.sleep(0.002)
                os._exit(0)
        await_mark("storm")
        sys.exit(3)
    """)
    options, flags = identity
    job = lab.run(*flags, "--grace", "200ms", script, **options)
    assert (job.status, job.result["stuck"]) == (3, [])


def test_interrupting_one_job_leaves_its_twin_alone(lab):
    script = lab.script("mark(f'up{Path(os.environ[\"RANKWARDEN_RUN_DIR\"]).name}'); await_mark('go')")
    first, second = lab.start(script), lab.start(script)
    lab.await_marks("uprun0", "uprun1")
    assert first.signal(signal.SIGINT).wait().result["outcome"] == "stopped"
    (lab / "go").touch()
    assert second.wait().status == 0


@pytest.mark.parametrize("victim", [None, "supervisor"])
def test_children_from_before_an_exec_are_not_the_jobs(lab, victim):
    shell = ["sh", "-c", 'sleep 1000 & echo $! >bystander; exec "$@"', "sh"]
    job = lab.start("--no-cgroup", "--grace", "100ms", lab.script(WHOLE_FAMILY), prefix=shell)
    lab.await_marks("rank0")
    os.kill(*((job.supervisor_pid, signal.SIGKILL) if victim else (job.pid, signal.SIGTERM)))
    job.wait()
    bystander = psutil.Process(int((lab / "bystander").read_text()))
    assert descendants() == [bystander]
    bystander.kill()
    bystander.wait()


def test_as_pid_1_it_reaps_orphans_and_stops_on_sigterm(lab):
    require_root()
    script = lab.script("""
        orphan = subprocess.check_output(["sh", "-c", "true & echo $!"]).decode().strip()
        while Path("/proc", orphan).exists():
            time.sleep(0.01)
        signal.signal(signal.SIGTERM, lambda *_: (mark("saved"), sys.exit(0)))
        mark("up")
        idle()
    """)
    job = lab.start(script, prefix=["unshare", "--pid", "--fork", "--mount-proc"])
    lab.await_marks("up")
    assert job.await_event("job_started")["guardian_pid"] == 1
    psutil.Process(job.pid).children()[0].terminate()
    assert (job.wait().status, job.result["outcome"]) == (143, "stopped")
    assert (lab / "saved").exists()


def test_a_process_stuck_in_the_kernel_is_named_and_ends_the_job(lab):
    freezer = Path("/sys/fs/cgroup/freezer")
    if not os.access(freezer, os.W_OK):
        pytest.skip("only the cgroup v1 freezer can make a process deaf to SIGKILL")
    frozen = freezer / lab.folder.name
    frozen.mkdir()
    try:
        script = lab.script("mark(f'rank{RANK}', os.getpid()); await_mark('go'); sys.exit(3)")
        job = lab.start("--nproc-per-node=2", "--max-restarts=1", "--grace=0.1", "--kill-timeout=0.3", script)
        pid, _ = lab.await_marks("rank0", "rank1")
        (frozen / "cgroup.procs").write_text(pid)
        (frozen / "freezer.state").write_text("FROZEN")
        wait_for(lambda: "FROZEN" in (frozen / "freezer.state").read_text())
        (lab / "go").touch()
        assert (job.wait().status, job.result["attempts"]) == (3, 1)
        assert [each["pid"] for each in job.result["stuck"]] == [int(pid)]
        assert "stuck in the kernel" in job.stderr
    finally:
        (frozen / "freezer.state").write_text("THAWED")
        wait_for(lambda: not (frozen / "cgroup.procs").read_text())
        frozen.rmdir()
        if cgroup := job.await_event("job_started")["cgroup"]:
            wait_for(lambda: not descendants())
            os.rmdir(cgroup)


def test_it_works_where_a_sandbox_has_no_pidfds_and_no_lists_of_children(lab):
    crippled = """
import errno, os, sys
def refuse(*_): raise OSError(errno.ENOSYS, "refused")
os.pidfd_open = refuse
exists = os.path.exists
os.path.exists = lambda path: path != "/proc/thread-self/children" and exists(path)
from rankwarden.commands import main
del sys.argv[1]
main()
"""
    script = lab.script(FAMILY + "\n    detach(); fork_worker(); sys.exit(7)")
    job = lab.run("--no-cgroup", "--grace", "100ms", script, prefix=[sys.executable, "-c", crippled])
    assert (job.status, len(job.result["leftovers"])) == (7, 2)


def test_many_ranks_start_under_a_low_soft_limit_and_inherit_it(lab):
    job = lab.run("--nproc-per-node", 100, "--no-python", "sh", "-c", "ulimit -n", prefix=["prlimit", "--nofile=64:"])
    assert job.stdout.split() == ["64"] * 100


def test_a_hard_limit_that_is_too_low_is_explained(lab):
    job = lab.run("--nproc-per-node", 100, "--no-python", "true", prefix=["prlimit", "--nofile=64"])
    assert job.status == 2
    assert "the hard limit is 64" in job.stderr


def test_closed_standard_descriptors_are_no_trouble(lab):
    command = f"exec {shlex.quote(RANKWARDEN)} run --run-dir run --no-python echo hello <&- >&- 2>&-"
    assert subprocess.call(["sh", "-c", command], cwd=lab.folder, env=lab.env) == 0
    assert (lab / "run/logs/default/attempt_0/0/stdout.log").read_text() == "hello\n"
