"""A supervisor that is short of descriptors or processes, or that is suspended."""

import os
import signal

import psutil
import pytest

from harness import alive, role, wait_for
from nodes import Nodes, finish_alike
from rankwarden.system.ports import Port
from strain import failing_forks, few_descriptors, limit_descriptors, no_descriptors, suspended, with_descriptors

SAVES = "on_term(lambda: note(f'saved {RANK}')); mark(f'up{RANK}'); idle()"
FAILS_ONCE = """
    import decimal
    mark(f"up{ATTEMPT}.{RANK}")
    if ATTEMPT == 0:
        await_mark("short")
        sys.exit(3)
"""


def test_sigterm_reaches_a_rank_whose_children_have_used_up_our_descriptors(lab):
    script = lab.script("""
        import rankwarden
        def child(index):
            rankwarden.heartbeat()
            mark(f"child{index}")
            signal.pause()
        for index in range(140):
            os.fork() or child(index)
        await_mark(*(f"child{index}" for index in range(140)))
        on_term(lambda: note("saved"))
        mark("up")
        idle()
    """)
    job = lab.start("--grace=10min", script, prefix=with_descriptors(256))
    lab.await_marks("up")
    assert (job.signal(signal.SIGTERM).wait().result["outcome"], lab.notes) == ("stopped", ["saved"])
    assert "Traceback" not in job.stderr and "Too many" not in job.stderr


@pytest.mark.parametrize("how", ["signal", "command"])
def test_a_stop_reaches_ranks_under_a_shell_with_no_descriptor_free(lab, how):
    job = lab.start("--nproc-per-node=2", "--no-python", "bash", "-c", f"python {lab.script(SAVES)}; true")
    lab.await_marks("up0", "up1")
    limit_descriptors(job.supervisor_pid, spare=0)
    job.signal(signal.SIGTERM) if how == "signal" else lab.rankwarden("stop", job.run_dir, check=True)
    assert (job.wait().result["outcome"], sorted(lab.notes)) == ("stopped", ["saved 0", "saved 1"])


def test_a_stop_reaches_the_ranks_while_no_process_or_thread_can_be_made(lab):
    job = lab.start("--nproc-per-node=2", lab.script(SAVES))
    lab.await_marks("up0", "up1")
    with failing_forks(job.pid, job.supervisor_pid):
        job.signal(signal.SIGTERM).wait()
    assert (job.result["outcome"], sorted(lab.notes)) == ("stopped", ["saved 0", "saved 1"])


@pytest.mark.parametrize("shortage", [failing_forks, no_descriptors], ids=["processes", "descriptors"])
def test_a_restart_waits_for_a_shortage_to_pass(lab, shortage):
    job = lab.start("--nproc-per-node=2", "--max-restarts=1", "--start=cold", lab.script(FAILS_ONCE))
    lab.await_marks("up0.0", "up0.1")
    with shortage(job.supervisor_pid):
        (lab / "short").touch()
        wait_for(lambda: "cannot start a process just now" in job.stderr or job.process.poll() is not None)
    assert (job.wait().status, job.result["attempts"]) == (0, 2)


def test_a_template_that_cannot_fork_for_a_moment_is_kept(lab):
    job = lab.start("--nproc-per-node=2", "--max-restarts=1", "--start=warm", lab.script(FAILS_ONCE))
    lab.await_marks("up0.0", "up0.1")
    template = job.await_event("template_started")["pid"]
    with failing_forks(template):
        (lab / "short").touch()
        job.await_event("attempt_started", count=2)
        wait_for(lambda: "nanosleep" in open(f"/proc/{template}/wchan").read(), "a pause between tries")  # noqa: SIM115
    assert (job.wait().status, len(job.events("template_started"))) == (0, 1)


def test_a_stop_ends_the_wait_for_a_process(lab):
    job = lab.start("--max-restarts=1", "--start=cold", lab.script(FAILS_ONCE))
    lab.await_marks("up0.0")
    with failing_forks(job.supervisor_pid):
        (lab / "short").touch()
        job.await_event("start_delayed")
        assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    assert not (lab / "up1.0").exists()


def test_a_node_goes_on_after_a_ctrl_z_that_outlasts_the_fence_that_its_guardian_knew(lab):
    port = Port()
    # The time is what is tested: the guardian sleeps through more than one node timeout.
    script = lab.script("""
        mark(f"up{RANK}")
        await_mark("suspended")
        time.sleep(12)
        mark(f"late{RANK}")
        await_mark("resumed")
    """)
    jobs = Nodes(lab, "static", port.number).start_all(2, "--node-timeout=10", "--max-restarts=1", script)
    lab.await_marks("up0", "up1")
    with suspended(jobs[1].pid):
        (lab / "suspended").touch()
        lab.await_marks("late0", "late1")
    wait_for(lambda: psutil.Process(jobs[1].pid).status() == psutil.STATUS_SLEEPING, "the guardian to catch up")
    (lab / "resumed").touch()
    result = finish_alike(jobs)
    port.release()
    assert (result["outcome"], result["attempts"]) == ("completed", 1)


@pytest.mark.parametrize("check", ["log", "http"])
def test_a_readiness_check_outlasts_a_shortage_of_descriptors(lab, check):
    port = Port()
    serves = f"""
        from http.server import HTTPServer, SimpleHTTPRequestHandler
        mark("up")
        await_mark("short")
        print("at port 7")
        HTTPServer(("127.0.0.1", {port.number}), SimpleHTTPRequestHandler).serve_forever()
    """
    ready = {"log": r"port \d+", "http": f"http://127.0.0.1:{port.number}/"}[check]
    job = lab.up(role("web", serves, kind="sink", ready={check: ready, "timeout": 20}), role("train", ""))
    lab.await_marks("up")
    with no_descriptors(job.supervisor_pid):
        (lab / "short").touch()
        wait_for(lambda: "at port 7" in job.stdout, "the line")
    assert job.wait().status == 0
    port.release()


def test_a_guardian_whose_spare_descriptors_are_no_use_writes_the_result_when_the_shortage_ends(lab):
    job = lab.start(lab.script("mark('up'); idle()"))
    lab.await_marks("up")
    guardian = psutil.Process(job.pid)
    with no_descriptors(job.pid, limit=3):
        held = guardian.num_fds()
        os.kill(job.supervisor_pid, signal.SIGKILL)
        wait_for(lambda: guardian.num_fds() <= held - 4, "the guardian to give up its spares")
        switches = guardian.num_ctx_switches().voluntary
        wait_for(lambda: not alive(job.pid) or guardian.num_ctx_switches().voluntary > switches + 3, "its tries")
    assert (job.wait().status, job.culprit["cause"]) == (137, "unknown")


def test_a_guardian_with_no_descriptor_free_still_writes_the_result_of_a_killed_supervisor(lab):
    job = lab.start(lab.script("mark('up'); idle()"))
    lab.await_marks("up")
    with few_descriptors(job.pid):
        os.kill(job.supervisor_pid, signal.SIGKILL)
        assert (job.wait().status, job.culprit["cause"]) == (137, "unknown")
