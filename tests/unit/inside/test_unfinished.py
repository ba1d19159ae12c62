"""Reading the entries of NCCL's flight recorder, which only a GPU can make. Their fields are from torch's source."""

from rankwarden.inside.unfinished import among

MEMBERS = {"0": [0, 1, 2, 3], "1": [1, 3]}


def entry(name, number, group="0", state="scheduled", is_p2p=False):
    return {
        "process_group": (group, "description"),
        "profiling_name": name,
        "collective_seq_id": 0 if is_p2p else number,
        "p2p_seq_id": number if is_p2p else 0,
        "is_p2p": is_p2p,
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
    assert found(done, entry("nccl:recv 0<-1", 1, group="1", is_p2p=True)) == [("1", 1, "recv", 3)]


def test_a_batch_of_transfers_finishes_as_one():
    parts = [entry("nccl:send 1->2", 4, is_p2p=True), entry("nccl:recv 1<-0", 4, is_p2p=True)]
    assert found(*parts, entry("nccl:coalesced", 4, is_p2p=True)) == [("0", 4, "send", 2), ("0", 4, "recv", 0)]
    assert found(*parts, entry("nccl:coalesced", 4, is_p2p=True, state="completed")) == []
