"""Two jobs in a row at one endpoint. The second runs, and takes nothing from the first."""

import contextlib
import signal

import pytest

from harness import role, wait_for
from nodes import Nodes, crash, etcd_server, finish_alike
from rankwarden.system.ports import Port

#: The slow node's rank leaves a process behind, which keeps the first job there until the test lets it go.
FIRST = """
    slow, code = map(int, sys.argv[1:])
    if RANK == slow:
        wait = "trap '' TERM; touch lingering; until [ -e release ]; do sleep 0.05; done"
        subprocess.Popen(["sh", "-c", wait], start_new_session=True)
    await_mark("lingering")
    sys.exit(code)
"""
SECOND = "note(f'second {RANK}')"


@pytest.fixture(params=["static", "c10d", "etcd"])
def nodes(request, lab):
    with contextlib.ExitStack() as stack:
        if request.param == "etcd":
            yield Nodes(lab, "etcd", stack.enter_context(etcd_server(lab.folder)))
        else:
            stack.callback((port := Port()).release)
            yield Nodes(lab, request.param, port.number)


def await_waiting(job):
    """Until it has seen the first job, or has wrongly ended."""
    wait_for(lambda: job.events("note", "store_awaited", "nodes_awaited") or job.process.poll() is not None)


def assert_second_job_ran(lab, jobs):
    result = finish_alike(jobs)
    assert (result["outcome"], result["attempts"], result["history"]) == ("completed", 1, [])
    assert sorted(lab.notes) == ["second 0", "second 1"]


@pytest.mark.parametrize(
    ("nodes", "flags", "options"),
    [
        *(pytest.param(backend, [], {}, id=backend) for backend in ("static", "c10d", "etcd")),
        pytest.param("etcd", ["--node-timeout=20"], {}, id="other terms"),
        pytest.param("c10d", [], {"run_id": "next"}, id="other id"),
        pytest.param("static", [], {"env": {"RANKWARDEN_SECRET": "next"}}, id="other secret"),
    ],
    indirect=["nodes"],
)
def test_a_job_waits_for_the_completed_one_that_still_leads(lab, nodes, flags, options):
    slow, quick = nodes.start_in_turn(2, "--grace=10min", lab.script(FIRST, "first.py"), 0, 0, nnodes=2)
    assert quick.wait().status == 0
    early = nodes.start(1, *flags, lab.script(SECOND), nnodes=2, **options)
    await_waiting(early)
    (lab / "release").touch()
    assert slow.wait().status == 0
    assert_second_job_ran(lab, [early, nodes.start(0, *flags, lab.script(SECOND), nnodes=2, **options)])


@pytest.mark.parametrize("killed", [0, 1])
def test_a_job_takes_nothing_from_one_that_was_killed_on_its_node(lab, nodes, killed):
    first = lab.script("on_term(lambda: await_mark('release')); mark(f'up{RANK}'); idle()", "first.py")
    jobs = nodes.start_in_turn(2, "--node-timeout=6", "--grace=10min", first, nnodes=2)
    lab.await_marks("up0", "up1")
    crash(jobs[killed])
    early = nodes.start(killed, "--node-timeout=6", lab.script(SECOND), nnodes=2)
    await_waiting(early)
    (lab / "release").touch()
    assert jobs[1 - killed].wait().culprit["cause"] == "node_lost"
    assert_second_job_ran(lab, [early, nodes.start(1 - killed, "--node-timeout=6", lab.script(SECOND), nnodes=2)])


@pytest.mark.parametrize(("nodes", "slow"), [("static", 0), ("c10d", 1), ("etcd", 1)], indirect=["nodes"])
def test_a_job_does_not_share_the_failure_of_the_one_that_still_leads(lab, nodes, slow):
    sink = "on_term(lambda: os.environ.get('SLOW') and await_mark('release')); print('up'); idle()"
    first = lab.job_file(role("sink", sink, kind="sink", ready={"log": "up"}), role("rank", "sys.exit(3)"), grace=600)
    nodes.serving, quick = slow, 1 - slow
    leader = nodes.start(slow, first, command="up", nnodes=2, env={"SLOW": "1"})
    leader.await_event("nodes_awaited")
    assert nodes.start(quick, first, command="up", nnodes=2).wait().status == 3
    early = nodes.start(quick, lab.script(SECOND), nnodes=2)
    await_waiting(early)
    (lab / "release").touch()
    assert leader.wait().status == 3
    assert_second_job_ran(lab, [early, nodes.start(slow, lab.script(SECOND), nnodes=2)])


def test_a_second_node_with_a_members_static_rank_does_not_report_its_outcome(lab):
    nodes = Nodes(lab, "static", (port := Port()).number)
    jobs = nodes.start_all(2, lab.script("mark(f'up{RANK}'); await_mark('release')", "first.py"))
    lab.await_marks("up0", "up1")
    early = nodes.start(1, lab.script(SECOND), nnodes=2)
    wait_for(lambda: early.events("note", "nodes_agreed"))
    (lab / "release").touch()
    assert finish_alike(jobs)["outcome"] == "completed"
    assert_second_job_ran(lab, [early, nodes.start(0, lab.script(SECOND), nnodes=2)])
    port.release()


def test_a_late_spare_ends_with_its_job_and_says_that_it_ran_nothing(lab, meet):
    nodes, script = meet(), lab.script("mark(f'up{RANK}'); await_mark('release')")
    jobs = nodes.start_all(2, script)
    lab.await_marks("up0", "up1")
    spare = nodes.start(2, script, nnodes=2)
    spare.await_event("nodes_agreed")
    (lab / "release").touch()
    assert {job.wait().status for job in (*jobs, spare)} == {0}
    assert "ran nothing" in spare.stderr


def test_a_node_that_waits_for_the_next_job_can_be_stopped(lab):
    nodes = Nodes(lab, "c10d", (port := Port()).number)
    slow, quick = nodes.start_all(2, "--grace=10min", lab.script(FIRST), 0, 0)
    quick.wait()
    early = nodes.start(1, lab.script(SECOND, "second.py"), nnodes=2)
    await_waiting(early)
    assert early.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    (lab / "release").touch()
    assert slow.wait().status == 0
    port.release()
