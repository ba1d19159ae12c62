"""`rankwarden wait`."""

import os
import signal

import psutil

from harness import descendants, wait_for

JOB = "mark('up'); await_mark('go'); sys.exit(int(sys.argv[1]))"


def waiting(lab, *words):
    """Returns once the command has found its job, and sleeps between two looks at it."""
    waiter = lab.start(*words, command="wait", run_dir=False)
    wait_for(lambda: "nanosleep" in read(f"/proc/{waiter.pid}/wchan") or waiter.process.poll() is not None)
    assert waiter.process.poll() is None, waiter.stderr
    return waiter


def read(path):
    with open(path) as file:
        return file.read()


def test_it_outlasts_a_timeout_and_ctrl_c_and_then_gives_the_status_of_a_detached_job(lab):
    job_id = lab.rankwarden("run", "--detach", lab.script(JOB), 7).stdout.strip()
    late = lab.rankwarden("wait", job_id, "--timeout", "50ms")
    assert late.returncode == 124 and "is still running" in late.stderr
    assert waiting(lab).signal(signal.SIGINT).wait().status == -signal.SIGINT

    waiter = waiting(lab, "job")
    (lab / "go").touch()
    assert waiter.wait().status == 7
    assert not descendants()
    assert f"{job_id} failed (exit 7): rank 0" in waiter.stderr
    assert lab.rankwarden("wait", "--timeout=0").returncode == 7


def test_it_exits_with_the_fatal_status_as_the_launching_command_does(lab):
    flags = "--fatal-exit-codes", 7, "--fatal-status", 78
    for code, status in [(3, 3), (7, 78)]:
        job = lab.run(*flags, lab.script(f"sys.exit({code})"))
        done = lab.rankwarden("wait", job.run_dir)
        assert (job.status, done.returncode, job.result["exit_code"]) == (status, status, code)
    (job.run_dir / "result.json").unlink()
    assert lab.rankwarden("wait", job.run_dir).returncode == 78


def test_it_gives_the_status_of_its_own_job_when_a_later_one_has_the_folder(lab):
    first = lab.start(lab.script(JOB), 0)
    lab.await_marks("up")
    first.await_event("job_started")
    waiter = waiting(lab, first.run_dir).signal(signal.SIGSTOP)
    (lab / "go").touch()
    first.wait()
    second = lab.start(lab.script("mark('second'); idle()", "second.py"), run_dir=first.run_dir)
    lab.await_marks("second")
    assert (waiter.signal(signal.SIGCONT).wait().status, waiter.stderr) == (0, "")
    second.signal(signal.SIGTERM).wait()
    assert lab.rankwarden("wait", first.run_dir).returncode == 143


def test_a_job_whose_supervisor_is_killed(lab):
    job = lab.start(lab.script(JOB), 0)
    supervisor = job.supervisor_pid
    waiter = waiting(lab)
    os.kill(supervisor, signal.SIGKILL)
    assert waiter.wait().status == job.wait().status == 137
    assert "supervisor was killed by SIGKILL" in waiter.stderr


def test_a_job_that_loses_guardian_and_supervisor_at_once(lab):
    job = lab.start(lab.script(JOB), 0)
    both = [psutil.Process(job.supervisor_pid), psutil.Process(job.pid)]
    lab.await_marks("up")
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in both:
            process.send_signal(signum)
    done = lab.rankwarden("wait")
    assert done.returncode == 1 and "crashed, and left no result" in done.stderr
    wait_for(lambda: not descendants())


def test_bad_input(lab):
    done = lab.rankwarden("wait", "--timeout", "soon")
    assert done.returncode == 2 and "--timeout: expected a duration" in done.stderr
    done = lab.rankwarden("wait", "nothing")
    assert done.returncode == 1 and "no job has the name" in done.stderr
