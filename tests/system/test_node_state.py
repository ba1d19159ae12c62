"""Kept state on several nodes."""

import json
import signal
import socket

import psutil
import pytest

from harness import wait_for
from kept_training import LOOP, take_results, training_script
from nodes import Nodes, crash, finish_alike
from rankwarden.system.ports import Port
from strain import failing_forks, few_descriptors, give_back_descriptors

EVERY_STEP = ("--state-interval=1", "--max-backoff=0", "--node-timeout=4")
PAUSE = "step == 10 and (HERE / 'hold').exists() and (mark(f'at{RANK}'), await_mark('go'))"


@pytest.fixture
def nodes(lab):
    port = Port()
    yield Nodes(lab, "c10d", port.number)
    port.release()


def calm_digests(lab, script):
    assert lab.run("--nproc-per-node=2", "--state-interval=off", script).status == 0
    return take_results(lab)[1]


def kept_step(lab, job):
    return (json.loads(lab.rankwarden("status", "--json", job.run_dir).stdout)["kept_state"] or {}).get("step")


def state_ports(job):
    """The port that every node keeps for the ranks' store is below those that the kernel hands out."""
    listening = (each.laddr.port for each in psutil.Process(job.supervisor_pid).net_connections() if not each.raddr)
    return [port for port in listening if port >= 29400]


def test_a_spare_resumes_a_lost_nodes_part_and_strangers_get_nothing(lab, nodes):
    script = training_script(lab, LOOP, on_step=PAUSE)
    calm = calm_digests(lab, script)
    (lab / "hold").touch()
    flags = *EVERY_STEP, "--state-copies=2", "--max-restarts=2", script
    options = {"nnodes": 2, "env": {"KILLS": json.dumps([[1, 4, "copy"]])}}
    first, second = nodes.start_in_turn(2, *flags, **options)
    lab.await_marks("at0", "at1")
    spare = nodes.start(2, *flags, **options)
    spare.await_event("nodes_agreed")
    step = wait_for(lambda: (found := kept_step(lab, first) or 0) > 4 and found)
    (port,) = state_ports(second)
    with socket.create_connection(("127.0.0.1", port)) as stranger, stranger.makefile("rb") as answer:
        stranger.sendall(b"x" * 48)
        assert len(answer.read()) == 16
    crash(second)
    (lab / "hold").unlink()
    assert (first.wait().status, spare.wait().status) == (0, 0)
    starts, digests = take_results(lab)
    assert (digests, starts[2] >= step) == (calm, True)
    assert spare.await_event("state_resumed")["source"] == "another node"


def test_without_copies_a_lost_node_means_a_fresh_start_for_all(lab, nodes):
    script = lab.script("""
        import rankwarden
        state = rankwarden.keep_state(things={})
        note(f"{ATTEMPT} {state.step}")
        state.commit()
        mark(f"at{RANK}")
        ATTEMPT or idle()
    """)
    flags = *EVERY_STEP, "--max-restarts=1", script
    first, second = nodes.start_in_turn(2, *flags, nnodes=2)
    lab.await_marks("at0", "at1")
    crash(second)
    assert (nodes.start(2, *flags, nnodes=2).wait().status, first.wait().status) == (0, 0)
    assert lab.notes[2:] == ["1 0"] * 2
    assert "some rank's part of it is missing" in first.stderr


def test_nodes_with_disks_of_their_own_resume_in_another_order(lab, nodes):
    script = lab.script("""
        import rankwarden
        things = {"rank": None}
        state = rankwarden.keep_state(things=things)
        note(f"{RANK} {state.step} {things['rank']}")
        things["rank"] = RANK
        while not state.restored:
            state.commit()
            mark(f"at{RANK}.{state.step}")
            await_mark(f"at{1 - RANK}.{state.step}")
    """)
    jobs = [nodes.start(node, f"--state-dir=disk{node}", script, nnodes=2) for node in range(2)]
    lab.await_marks("at0.5", "at1.5")
    jobs[0].signal(signal.SIGTERM)
    assert finish_alike(jobs)["outcome"] == "stopped"
    step = min(each.result["kept_state"]["step"] for each in jobs)
    jobs = [nodes.start(node, f"--state-dir=disk{1 - node}", script, nnodes=2, run_id="next") for node in range(2)]
    assert finish_alike(jobs)["outcome"] == "completed"
    assert step >= 5 and sorted(lab.notes[2:]) == [f"{rank} {step} {rank}" for rank in range(2)]
    assert not list(lab.folder.glob("disk*/*"))


def test_one_node_that_cannot_keep_state_holds_nobody_up(lab, nodes):
    script = lab.script("""
        import rankwarden
        state = rankwarden.keep_state(things={"odd": object() if RANK else 0})
        while not (HERE / "go").exists():
            state.commit()
            time.sleep(0.01)
    """)
    jobs = nodes.start_all(2, *EVERY_STEP, script)
    reasons = [each.await_event("state_not_kept")["reason"] for each in jobs]
    (lab / "go").touch()
    assert finish_alike(jobs)["outcome"] == "completed"
    assert "another node" in reasons[0] and "things.odd" in reasons[1]


def test_a_job_that_keeps_no_state_opens_no_port_for_it(lab, nodes):
    jobs = nodes.start_all(2, "--state-copies=2", lab.script("mark(f'at{RANK}'); await_mark('go')"))
    lab.await_marks("at0", "at1")
    assert state_ports(jobs[1]) == []
    (lab / "go").touch()
    finish_alike(jobs)


def test_a_node_that_can_make_no_thread_outlives_its_first_connection_for_state(lab, nodes):
    script = lab.script("""
        import rankwarden
        mark(f"at{RANK}")
        await_mark("go")
        rankwarden.keep_state(things={}).commit()
        mark(f"kept{RANK}")
        await_mark("end")
    """)
    jobs = nodes.start_all(2, *EVERY_STEP, script)
    lab.await_marks("at0", "at1")
    with failing_forks(jobs[1].supervisor_pid):
        (lab / "go").touch()
        wait_for(lambda: (lab / "kept1").exists() or jobs[1].process.poll() is not None)
    wait_for(lambda: kept_step(lab, jobs[0]) == 1 or jobs[1].process.poll() is not None)
    (lab / "end").touch()
    assert finish_alike(jobs)["outcome"] == "completed"


@pytest.mark.parametrize("short", [0, 1], ids=["the node that has the copy", "the node that fetches it"])
def test_a_copy_is_fetched_through_a_passing_shortage_of_descriptors(lab, nodes, short):
    script = lab.script("""
        import rankwarden
        if ATTEMPT:
            mark(f"at{RANK}")
            await_mark("go")
        state = rankwarden.keep_state(things={})
        if not ATTEMPT:
            state.commit()
            idle()
        note(state.step)
    """)
    flags = *EVERY_STEP, "--state-copies=2", "--max-restarts=1", script
    first, second = nodes.start_in_turn(2, *flags, nnodes=2)
    first.await_event("attempt_started")
    spare = nodes.start(2, *flags, nnodes=2)
    spare.await_event("nodes_agreed")
    wait_for(lambda: kept_step(lab, first) == 1)
    crash(second)
    lab.await_marks("at0", "at1")
    with few_descriptors(pid := (first, spare)[short].supervisor_pid):
        (lab / "go").touch()
        give_back_descriptors(pid, until=lambda: len(lab.notes) == 2)
    assert (first.wait().status, spare.wait().status, lab.notes) == (0, 0, ["1", "1"])
