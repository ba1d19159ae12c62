"""Batch files that were written for torchrun, with only the launcher's name changed, under a real Slurm."""

import pytest

BATCH_FILE = """\
#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
export HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
"""
SUM = """
    import socket
    join()
    total = torch.ones(1)
    dist.all_reduce(total)
    note(f"{socket.gethostname()} {RANK} {total.item():.0f}")
    dist.destroy_process_group()
"""
STATIC = "--nnodes $SLURM_NNODES --node_rank $SLURM_PROCID --master_addr $HEAD"
C10D = "--nnodes $SLURM_NNODES --rdzv_backend c10d --rdzv_endpoint $HEAD:6000"

LINES = {
    "a role for each node": f"srun bash -c 'rankwarden run {STATIC} --role $(hostname -s): --tee 3 job.py'",
    # The batch script expands SLURM_PROCID, so it is 0 on both nodes.
    "one rank for all": f"srun rankwarden run {C10D} --node_rank $SLURM_PROCID --max_restarts 0 --tee 3 job.py",
    "a step for each node": f"""
        for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
            srun --nodes=1 --ntasks=1 --nodelist=$node rankwarden run {C10D} --rdzv_id $SLURM_JOB_ID job.py &
        done
        wait -n && wait -n
    """,
}


def run_batch_file(lab, slurm, line):
    job = slurm.submit(lab.file("job.sbatch", BATCH_FILE + line))
    assert slurm.await_end(job) == ("COMPLETED", "0:0")


@pytest.mark.parametrize("line", LINES.values(), ids=list(LINES))
def test_a_batch_file_completes(lab, boot_slurm, line):
    lab.torch_script(SUM)
    run_batch_file(lab, boot_slurm(), line)
    assert sorted(lab.notes) == ["node1 0 2", "node2 1 2"]


def test_jobs_in_a_row_on_one_endpoint_each_run(lab, boot_slurm):
    lab.script("""
        note(f"{sys.argv[1]} {RANK}")
        if RANK == 0:
            subprocess.Popen(["sleep", "3"], start_new_session=True)
    """)
    line = f"srun bash -c 'for phase in a b; do rankwarden run {STATIC} job.py $phase || exit; done'"
    run_batch_file(lab, boot_slurm(), line)
    assert sorted(lab.notes) == ["a 0", "a 1", "b 0", "b 1"]
