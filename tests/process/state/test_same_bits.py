"""A run that is killed, with no checkpoint on disk, ends on the same bits as a calm one."""

import pytest

from kept_training import LOOP, check_killed_again_and_again


def test_ddp(lab):
    check_killed_again_and_again(lab, LOOP, "--nproc-per-node=2")


@pytest.mark.sweep
def test_fsdp2(lab):
    lab.env["SHARD"] = "1"
    check_killed_again_and_again(lab, LOOP, "--nproc-per-node=3")
