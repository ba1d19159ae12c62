"""Batch scripts that keep their own srun line, with `rankwarden run` in place of `torchrun`."""

import pytest

HEAD = """#!/bin/bash
set -e
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
meet="--rdzv_backend c10d --rdzv_endpoint $first:29500"
"""
#: sbatch's words, the script's lines, and the world size that each rank sees.
SHAPES = {
    "a job in each task": ("-N2 --ntasks-per-node=2", "srun rankwarden run job.py", [1] * 4),
    "a job on each node": (
        "-N2",
        "srun rankwarden run --rdzv_backend c10d --rdzv_endpoint localhost:0 job.py",
        [1] * 2,
    ),
    "the first node apart": (
        "-N3",
        """srun -N2 -n2 --exclude $first rankwarden run --nnodes 3 $meet job.py &
        rankwarden run --nnodes 3 $meet job.py
        wait $!""",
        [3] * 3,
    ),
    "a heterogeneous step": (
        "-N1 : -N1",
        "srun --het-group=0,1 --kill-on-bad-exit=1 --wait=60 rankwarden run --nnodes 2 $meet job.py",
        [2] * 2,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_it_completes_with_the_ranks_that_torchrun_would_start(lab, boot_slurm, shape):
    request, lines, worlds = SHAPES[shape]
    lab.script("note(os.environ['WORLD_SIZE'])")
    slurm = boot_slurm(3)
    job = slurm.submit(request, lab.file("job.sbatch", HEAD + lines))
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert list(map(int, lab.notes)) == worlds


def test_a_job_submitted_from_a_step_does_not_take_that_step_for_its_own(lab, boot_slurm):
    lab.script("note(os.environ['WORLD_SIZE'])")
    lab.file("job.sbatch", HEAD + "rankwarden run job.py\nrankwarden slurm run job.py")
    slurm = boot_slurm(2)
    job = slurm("srun -N2 sh -c '[ $SLURM_PROCID = 1 ] || sbatch --parsable -N1 -n1 --output=slurm.out job.sbatch'")
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert lab.notes == ["1", "1"]
