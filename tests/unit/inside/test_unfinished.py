"""Reading the entries of NCCL's flight recorder, which only a GPU can make. Their fields are from torch's source."""

import pytest

from rankwarden.inside.unfinished import among

MEMBERS = {"0": [0, 1, 2, 3], "1": [1, 3]}


def entry(name, collectives, transfers=0, group="0", state="scheduled", pg_id=0):
    """Each entry has both of its group's counts. A batch's own entry is never marked as a transfer."""
    return {
        "pg_id": pg_id,
        "process_group": (group, "description"),
        "profiling_name": name,
        "collective_seq_id": collectives,
        "p2p_seq_id": transfers,
        "is_p2p": name.startswith(("nccl:send", "nccl:recv")),
        "state": state,
        "retired": False,
        "input_sizes": [[2, 3]],
    }


def found(*entries):
    return [(each["group"], each["number"], each["name"], each["peer"]) for each in among(entries, MEMBERS)]


def test_the_oldest_unfinished_collective_of_each_living_group_is_found():
    assert found(
        entry("nccl:all_reduce", 1, state="completed"),
        entry("nccl:_reduce_scatter_base", 2),
        entry("nccl:all_reduce", 3),
        entry("nccl:all_reduce_barrier", 1, group="1"),
        entry("nccl:all_reduce", 1, group="destroyed"),
    ) == [("0", 2, "reduce_scatter_base", None), ("1", 1, "barrier", None)]


def test_a_transfer_is_numbered_apart_and_its_peer_is_a_global_rank():
    done = entry("nccl:all_reduce", 1, group="1", state="completed")
    assert found(done, entry("nccl:recv 0<-1", 1, 1, group="1")) == [("1", 1, "recv", 3)]


@pytest.mark.parametrize("counts", [(1, 4), (2, 3)], ids=["counted as a transfer", "counted as a collective"])
def test_a_batch_of_transfers_finishes_as_one(counts):
    earlier = [entry("nccl:all_reduce", 1, 3, state="completed")]
    parts = [entry("nccl:send 1->2", *counts), entry("nccl:recv 1<-0", *counts)]
    waits = [("0", counts[1], "send", 2), ("0", counts[1], "recv", 0)]
    assert found(*earlier, *parts, entry("nccl:coalesced", *counts)) == waits
    assert found(*earlier, *parts, entry("nccl:coalesced", *counts, state="completed")) == []


def test_a_finished_batch_does_not_finish_the_collective_before_it():
    batch = [entry("nccl:send 1->2", 1, 1), entry("nccl:coalesced", 1, 1, state="completed")]
    assert found(entry("nccl:all_reduce", 1), *batch) == [("0", 1, "all_reduce", None)]


def test_a_group_is_not_taken_for_a_destroyed_one_of_the_same_name():
    destroyed = entry("nccl:all_reduce", 1, state="completed"), entry("nccl:all_reduce", 2)
    assert found(*destroyed, entry("nccl:broadcast", 1, pg_id=1)) == [("0", 1, "broadcast", None)]
    assert found(*destroyed, entry("nccl:broadcast", 1, pg_id=1, state="completed")) == []
