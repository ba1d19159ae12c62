"""A shortage of descriptors that passes delays a job, and changes nothing in what it does."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

from harness import role, wait_for
from strain import few_descriptors, give_back_descriptors, no_descriptors

#: The ranks start once the test has made `go`.
GATE = role("gate", "mark('gate', os.getpid()); idle()", kind="rpc", ready={"file": "go"})
RESUMES = """
    import rankwarden
    mark(f"at{RANK}")
    await_mark("go")
    state = rankwarden.keep_state(things={})
    note(state.step)
    if not state.step:
        state.commit()
        mark(f"kept{RANK}")
        idle()
"""


@contextlib.contextmanager
def short_from_go(lab, job, spare=0):
    with few_descriptors(job.supervisor_pid, spare):
        (lab / "go").touch()
        yield


def await_a_delayed_start(job):
    wait_for(lambda: "cannot start a process just now" in job.stderr or job.process.poll() is not None)


def test_python_is_not_taken_for_a_wrapper(lab):
    job = lab.up(GATE, role("train", "import decimal; note('ran')"), start="warm", preload=["decimal"])
    lab.await_marks("gate")
    with short_from_go(lab, job):
        await_a_delayed_start(job)
    assert (job.wait().status, lab.notes) == (0, ["ran"])


def test_a_wrapper_still_finds_pythonpath_unset(lab):
    lab.file("wrapper.sh", 'echo "${PYTHONPATH:-unset}" | cat >notes; export PYTHONPATH=${PYTHONPATH:-src}')
    job = lab.up(GATE, role("train", "", command=["bash", "wrapper.sh"]))
    lab.await_marks("gate")
    with short_from_go(lab, job):
        await_a_delayed_start(job)
    assert (job.wait().status, lab.notes) == (0, ["unset"])


@pytest.mark.parametrize("spare", [2, 3])
def test_a_failure_is_judged_while_a_rank_has_only_some_of_its_pipes(lab, spare):
    job = lab.up(GATE, role("train", "import decimal; idle()", count=2), start="warm", preload=["decimal"])
    (gate,) = lab.await_marks("gate")
    with short_from_go(lab, job, spare):
        await_a_delayed_start(job)
        os.kill(int(gate), signal.SIGKILL)
        wait_for(lambda: not os.path.exists(f"/proc/{gate}"))
    assert (job.wait().culprit["pid"], job.events("internal_error")) == (int(gate), [])


def test_kept_state_is_still_resumed_from_disk(lab):
    flags = "--state-interval=1", "--state-dir=kept", lab.script(RESUMES)
    (lab / "go").touch()
    first = lab.start(*flags)
    lab.await_marks("kept0")
    first.signal(signal.SIGTERM).wait()
    for name in ("go", "at0", "notes"):
        (lab / name).unlink()
    job = lab.start(*flags)
    lab.await_marks("at0")
    with short_from_go(lab, job):
        give_back_descriptors(job.supervisor_pid, until=lambda: lab.notes)
    assert lab.notes == ["1"]
    assert job.wait().status == 0


def test_kept_state_is_still_written_at_a_stop(lab):
    (lab / "go").touch()
    job = lab.start("--state-interval=1", "--state-dir=kept", lab.script(RESUMES))
    lab.await_marks("kept0")
    # Below the spare ones too.
    with no_descriptors(job.supervisor_pid, limit=3):
        job.signal(signal.SIGTERM)
        give_back_descriptors(job.supervisor_pid, until=lambda: job.process.poll() is not None)
    assert os.listdir(job.wait().result["kept_state"]["path"]) == ["rank-0-of-1.safetensors"]


def test_a_loader_still_gets_its_pool_worker(lab):
    script = lab.torch_script("""
        if __name__ == "__main__":
            mark("at")
            await_mark("go")
            note(sum(torch.utils.data.DataLoader(range(4), num_workers=1)).item())
    """)
    job = lab.start("--loader-start=pool", script)
    lab.await_marks("at")
    with short_from_go(lab, job):
        give_back_descriptors(job.supervisor_pid, until=lambda: lab.notes)
    assert (job.wait().status, lab.notes) == (0, ["6"])


def test_the_messages_behind_a_waiting_request_are_read_when_its_process_exits(lab):
    leaves = "    signal.signal(signal.SIGUSR1, lambda *_: (rankwarden.heartbeat(7), sys.exit(3)))"
    job = lab.start("--state-interval=1", lab.script(leaves + RESUMES))
    lab.await_marks("at0")
    rank = job.await_event("process_started")["pid"]
    with no_descriptors(job.supervisor_pid):
        (lab / "go").touch()
        wait_for(lambda: "skb_wait" in Path(f"/proc/{rank}/wchan").read_text(), "the wait for an answer")
        os.kill(rank, signal.SIGUSR1)
        job.wait()
    assert (job.result["exit_code"], job.await_event("process_exited")["step"]) == (3, 7)


def test_the_interface_towards_another_node_is_still_found(lab):
    script = """if True:
        import contextlib, os, resource
        from rankwarden.system import network, shortage
        shortage.reserve_descriptors()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while os.dup(1):
                pass
        print(network.interface_towards(["127.0.0.1"]))
    """
    assert lab.call("python", "-c", script).stdout == "lo\n"


def test_a_stop_writes_kept_state_though_the_shortage_never_passes(lab):
    (lab / "go").touch()
    job = lab.start("--nproc-per-node=8", "--state-interval=1", "--state-dir=kept", lab.script(RESUMES))
    lab.await_marks(*(f"kept{rank}" for rank in range(8)))
    with no_descriptors(job.supervisor_pid):
        job.signal(signal.SIGTERM).wait()
    assert job.events("state_not_written") == []
    assert len(os.listdir(job.result["kept_state"]["path"])) == 8


def test_a_rank_that_waits_for_our_descriptors_is_not_hung(lab):
    script = lab.script("""
        import rankwarden
        state = rankwarden.keep_state(things={})
        while not (HERE / "go").exists():
            rankwarden.heartbeat()
            time.sleep(0.01)
        state.commit()
    """)
    job = lab.start("--state-interval=1", "--hang-timeout=1", script)
    job.await_event("group_progressed")
    supervisor = psutil.Process(job.supervisor_pid)
    with no_descriptors(job.supervisor_pid), contextlib.suppress(psutil.NoSuchProcess):
        (lab / "go").touch()
        # Ten tries a second, so these outlast several hang timeouts.
        enough = supervisor.num_ctx_switches().voluntary + 100
        wait_for(lambda: supervisor.num_ctx_switches().voluntary > enough)
    assert (job.wait().status, job.events("state_not_kept")) == (0, [])
