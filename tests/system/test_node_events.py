"""`--on-event` and a stall on several nodes."""

import json
import signal

import pytest

from harness import wait_for
from nodes import crash

SCRIPT = """
    import rankwarden
    mark(f"up{ATTEMPT}.{RANK}")
    while not (HERE / "done").exists():
        if RANK == 1 and not (HERE / "pause").exists():
            rankwarden.heartbeat()
        time.sleep(0.05)
"""
FLAGS = "--on-event=sh -c 'cat >>told'", "--max-backoff=0", "--ranks-store=rank0", "--node-timeout=4"


def told(lab):
    lines = (lab / "told").read_text().splitlines(keepends=True) if (lab / "told").exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def await_told(lab, *events):
    wait_for(lambda: len(told(lab)) >= len(events), events[-1])
    assert tuple(each["event"] for each in told(lab)) == events


@pytest.mark.parametrize("meet", ["etcd"], indirect=True)
def test_one_node_tells_while_the_first_is_lost_and_replaced(lab, nodes):
    flags = *FLAGS, "--max-restarts=1", "--hang-warning=2", lab.script(SCRIPT)
    first, second = nodes.start_in_turn(2, *flags, nnodes=2)
    second.await_event("group_progressed")
    (lab / "pause").touch()
    for job in (first, second):
        job.await_event("group_still")
    assert [each["state"] for each in json.loads(lab.rankwarden("ls", "--json").stdout)] == ["stalled"] * 2
    status = json.loads(lab.rankwarden("status", "--json", first.run_dir).stdout)
    assert [each["kind"] for each in status["warnings"]] == ["group_still"] and status["step"]
    # Only the second node sees progress.
    (lab / "pause").unlink()
    await_told(lab, "started", "stalled", "recovered")
    crash(first)
    first = nodes.start(0, *flags, nnodes=2)
    lab.await_marks("up1.0", "up1.1")
    (lab / "done").touch()
    assert (first.wait().status, second.wait().status) == (0, 0)
    await_told(lab, "started", "stalled", "recovered", "failed", "restarted", "finished")
    assert {each["run_dir"] for each in told(lab)[3:]} == {str(second.run_dir)}
    assert (len({each["id"] for each in told(lab)}), told(lab)[3]["culprit"]["cause"]) == (1, "node_lost")


@pytest.mark.parametrize("meet", ["c10d"], indirect=True)
def test_one_node_tells_when_the_store_is_replaced_and_then_lost(lab, nodes):
    flags = *FLAGS, "--on-node-stop=wait", lab.script(SCRIPT)
    first, *others = nodes.start_all(3, *flags, nnodes=3)
    await_told(lab, "started")
    first.signal(signal.SIGTERM).wait()
    first = nodes.start(0, *flags, nnodes=3)
    await_told(lab, "started", "restarted")
    lab.await_marks("up1.0", "up1.1", "up1.2")
    crash(first)
    assert [job.wait().culprit["cause"] for job in others] == ["node_lost"] * 2
    await_told(lab, "started", "restarted", "failed", "finished")
