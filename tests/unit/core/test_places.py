"""What a stack shows about a rank that may be saving."""

import pytest

from rankwarden.core.diagnosis.places import may_be_saving
from rankwarden.core.records.evidence import Place
from rankwarden.core.records.identity import UnitId
from rankwarden.core.records.stacks import Frame, Snapshot, Thread

TRAINING = Frame("train.py", 1, "step")


def is_saving(main, *other, place=Place.DEVICE):
    threads = Thread("MainThread", (main,)), Thread("thread", other)
    return may_be_saving(
        Snapshot(unit=UnitId("r", 0), rank=0, pid=1, is_program=True, threads=threads), place, (), False
    )


@pytest.mark.parametrize(
    ("file", "function", "expected"),
    [
        ("train.py", "write_checkpoint", True),
        ("train.py", "_ckpt_worker", True),
        ("train.py", "persist", True),
        ("/lib/python3.11/shutil.py", "copyfile", True),
        ("/lib/python3.11/pathlib.py", "write_bytes", True),
        ("/site-packages/torch/utils/checkpoint.py", "checkpoint", False),
        ("/site-packages/tensorboard/event_file_writer.py", "run", False),
    ],
)
def test_a_thread_may_save_under_other_names(file, function, expected):
    assert is_saving(TRAINING, Frame(file, 1, function), place=Place.WORK) is expected


def test_activation_checkpointing_is_no_save():
    assert not is_saving(Frame("model.py", 1, "checkpointed_forward"))


def test_a_writer_that_waits_for_work_is_not_saving():
    assert not is_saving(TRAINING, Frame("log.py", 1, "write_loop"), Frame("/lib/python3.11/queue.py", 1, "get"))
