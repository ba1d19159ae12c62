"""Waits that cross from one node to another, on the stand-in for NCCL."""

import pytest

from nodes import Nodes, crash, finish_alike
from rankwarden.system.ports import Port

pytestmark = pytest.mark.usefixtures("stand_in")

# Rank 0 waits for 1, that for 2 on the other node, and that for 3.
CHAIN = """
    signal.signal(signal.SIGTERM, lambda *_: None)
    join()
    pairs = [(new_group([first, first + 1]), (first, first + 1)) for first in (2, 1, 0)]
    for number in range(10**6 if ATTEMPT == 0 else 1):
        if (RANK, number) == (3, 5):
            {fault}
        for group, members in pairs:
            if RANK in members:
                step(group)
    barrier()
"""


@pytest.fixture
def nodes(lab):
    """One kind of store is enough, since all of this goes through the same messages."""
    port = Port()
    yield Nodes(lab, "c10d", port.number)
    port.release()


@pytest.mark.parametrize(
    ("fault", "flags", "cause"),
    [
        ("nccl.native_wait(1000)", ["--hang-timeout=3"], "hang"),
        ("os._exit(0)", [], "early_exit"),
    ],
)
def test_the_rank_at_the_end_of_a_chain_is_named(lab, nodes, fault, flags, cause):
    script = lab.torch_script(CHAIN.format(fault=fault))
    culprit = finish_alike(nodes.start_all(2, "--nproc-per-node=2", "--grace=2", *flags, script))["culprit"]
    assert (culprit["rank"], culprit["node"], culprit["cause"]) == (3, 1, cause)


def test_a_crash_releases_the_ranks_of_both_nodes(lab, nodes):
    script = lab.torch_script(CHAIN.format(fault="os.kill(os.getpid(), signal.SIGKILL)"))
    jobs = nodes.start_all(2, "--nproc-per-node=2", "--grace=1000", "--max-restarts=1", script)
    assert finish_alike(jobs)["outcome"] == "completed"
    assert [sorted(each["rank"] for each in job.events("process_released")) for job in jobs] == [[0, 1], [2]]


def test_a_rank_that_waits_for_a_lost_node_is_released(lab, nodes):
    script = lab.torch_script("""
        signal.signal(signal.SIGTERM, lambda *_: None)
        join()
        mark(f"up{RANK}")
        step() if RANK == 0 else idle()
    """)
    jobs = nodes.start_in_turn(2, "--grace=1000", "--node-timeout=3", script, nnodes=2)
    lab.await_marks("up0", "up1")
    crash(jobs[1])
    assert (jobs[0].wait().culprit["cause"], len(jobs[0].events("process_released"))) == ("node_lost", 1)


def test_an_exit_before_the_group_is_formed_is_named_from_another_node(lab, nodes):
    culprit = finish_alike(nodes.start_all(2, lab.torch_script("RANK == 1 or join()")))["culprit"]
    assert (culprit["rank"], culprit["cause"]) == (1, "early_exit")


def test_every_node_names_a_rank_that_left_a_completed_job_early(lab, nodes):
    lab.backend = "gloo"
    script = lab.torch_script("""
        import contextlib
        join()
        with contextlib.suppress(RuntimeError):
            for number in range(5 if RANK == 1 else 10):
                step()
    """)
    jobs = nodes.start_all(2, script)
    assert finish_alike(jobs)["outcome"] == "completed"
    assert [[each["rank"] for each in job.result["left_early"]] for job in jobs] == [[1], [1]]
