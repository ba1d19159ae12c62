"""The ranks' store in a job of two nodes, on each kind of launch line."""

import pytest

from nodes import Nodes, finish_alike
from rankwarden.system.ports import Port

SUM = """
    def show_sum(group=None):
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        note(f"{ATTEMPT}: {int(total)}")
"""


@pytest.fixture(params=["static", "c10d"])
def nodes(lab, request):
    port = Port()
    yield Nodes(lab, request.param, port.number)
    port.release()


def test_a_script_may_set_the_launch_lines_address_and_port_in_every_attempt(lab, nodes):
    script = lab.torch_script(f"""{SUM}
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="{nodes.port}")
    join()
    show_sum()
    dist.barrier()
    sys.exit(RANK == 1 and ATTEMPT == 0)
    """)
    result = finish_alike(nodes.start_all(2, "--max-restarts=1", script))
    assert (result["outcome"], lab.notes) == ("completed", ["0: 2"] * 2 + ["1: 2"] * 2)


def test_the_store_outlives_every_rank_of_its_node_and_a_group_can_be_made_again(lab, nodes):
    script = lab.torch_script(f"""{SUM}
    join()
    dist.destroy_process_group()
    if RANK > 0:
        await_mark("rank 0 has gone")
        dist.init_process_group("gloo", rank=RANK - 1, world_size=2)
        show_sum()
        dist.barrier()
    """)
    jobs = [nodes.start(node, f"--nproc-per-node={node + 1}", script, nnodes=2) for node in range(2)]
    jobs[0].await_event("process_exited")
    (lab / "rank 0 has gone").touch()
    assert (finish_alike(jobs)["outcome"], lab.notes) == ("completed", ["0: 2"] * 2)
