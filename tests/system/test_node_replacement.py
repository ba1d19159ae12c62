"""`--on-node-stop wait`. The nodes' own store needs torch; their scripts need none."""

import signal

import pytest

from harness import orderly, role, wait_for
from nodes import Nodes, finish_alike
from rankwarden.system.ports import Port

WAIT = ("--on-node-stop=wait", "--max-backoff=0")
SCRIPT = """
    on_term(lambda: note(f"saved {ATTEMPT} {RANK}"))
    mark(f"up{ATTEMPT}.{RANK}", os.environ["RANKWARDEN_JOB"])
    while not (HERE / "go").exists():
        if RANK == 1 and (HERE / f"fail{ATTEMPT}").exists():
            sys.exit(3)
        time.sleep(0.01)
"""


@pytest.fixture
def static(lab):
    port = Port()
    yield Nodes(lab, "static", port.number)
    port.release()


def evict(job):
    assert job.signal(signal.SIGTERM).wait().status == -signal.SIGTERM


def test_each_node_in_turn_is_replaced_and_the_job_keeps_its_id_and_its_count_of_restarts(lab, nodes):
    flags = *WAIT, "--max-restarts=1", lab.script(SCRIPT)
    (lab / "fail0").touch()
    first, second = nodes.start_in_turn(2, *flags, nnodes=2)
    ids = lab.await_marks("up1.0", "up1.1")
    evict(first)
    first = nodes.start(0, *flags, nnodes=2)
    ids += lab.await_marks("up2.0", "up2.1")
    evict(second)
    second = nodes.start(1, *flags, nnodes=2)
    ids += lab.await_marks("up3.0", "up3.1")
    assert len(set(ids)) == 1
    assert {f"saved {attempt} {rank}" for attempt in (1, 2) for rank in (0, 1)} <= set(lab.notes)
    (lab / "fail3").touch()
    assert (first.wait().status, second.wait().status, first.result["attempts"]) == (3, 3, 4)


def test_a_spare_and_a_node_that_is_still_saving_both_reach_the_next_store(lab, static):
    script = lab.script("""
        on_term(lambda: RANK == 1 and await_mark("saved"))
        mark(f"up{ATTEMPT}.{RANK}")
        await_mark("go")
    """)
    static.backend = "c10d"
    first = static.start(0, *WAIT, "--stop-deadline=2", script, nnodes=2)
    second = static.start(1, *WAIT, script, nnodes=2)
    lab.await_marks("up0.0", "up0.1")
    spare = static.start(2, *WAIT, script, nnodes=2)
    spare.await_event("nodes_agreed")
    evict(first)
    first = static.start(0, *WAIT, script, nnodes=2)
    wait_for(lambda: all(job.events("store_awaited") for job in (second, spare)))
    (lab / "saved").touch()
    lab.await_marks("up1.0", "up1.1")
    (lab / "go").touch()
    assert [job.wait().status for job in (first, second, spare)] == [0, 0, 0]
    assert not second.events("process_killed")


def test_stopping_every_node_ends_the_job_and_runs_on_finish_once(lab, nodes):
    hook = "--on-finish=sh -c 'echo finished >>notes'"
    script = lab.script("on_term(lambda: await_mark('go')); mark(f'up{RANK}'); idle()")
    jobs = nodes.start_in_turn(2, *WAIT, hook, script, nnodes=2)
    lab.await_marks("up0", "up1")
    for job in jobs:
        job.signal(signal.SIGTERM).await_event("stop_requested")
    (lab / "go").touch()
    assert finish_alike(jobs)["outcome"] == "stopped"
    assert lab.notes == ["finished"]


def test_a_node_that_waits_for_the_store_can_be_stopped_or_gives_up(lab, static):
    script = lab.script(SCRIPT)
    first, second = (static.start(node, *WAIT, script, nnodes=3) for node in (0, 1))
    third = static.start(2, *WAIT, script, nnodes=3, conf=["rejoin_timeout=1"])
    lab.await_marks("up0.0", "up0.1", "up0.2")
    evict(first)
    second.await_event("store_awaited")
    evict(second)
    assert third.wait().culprit["cause"] == "node_lost" and "no store at" in third.culprit["message"]


def test_a_node_with_two_stages_of_sinks_leaves_and_the_last_to_be_stopped_runs_on_finish(lab):
    roles = orderly("db", kind="sink"), orderly("logger", kind="sink", after=["db"]), role("trainer", SCRIPT)
    hook = ["sh", "-c", "echo finished >>notes"]
    (port := Port()).release()
    flags = *WAIT, "--nnodes=2", f"--master-port={port.number}", lab.job_file(*roles, on_finish=hook)
    first, second = (lab.start(f"--node-rank={node}", *flags, command="up") for node in (0, 1))
    second.run_dir /= "node-1"
    lab.await_marks("up0.0", "up0.1")
    evict(first)
    second.await_event("store_awaited")
    assert lab.notes[-2:] == ["stop logger", "stop db"]
    evict(second)
    assert lab.notes[-3:] == ["stop logger", "stop db", "finished"]
