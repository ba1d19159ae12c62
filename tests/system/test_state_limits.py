"""Kept state under a real Slurm, a memory limit and a full disk."""

import pytest
from memory_limit import memory_limit

from harness import require, require_root
from kept_training import LOOP, take_results, training_script
from sandbox import WRAPPER


def test_a_requeued_job_ends_on_the_same_bits(lab, boot_slurm):
    hold = "step == 10 and (HERE / 'hold').exists() and (mark(f'at{RANK}'), await_mark('go'))"
    script = training_script(lab, LOOP, on_step=hold)
    assert lab.run("--nproc-per-node=2", "--state-interval=off", script).status == 0
    _, calm = take_results(lab)
    (lab / "hold").touch()
    slurm = boot_slurm()
    job = slurm.submit("-N2", WRAPPER, "run --state-dir kept --state-interval 5", script)
    lab.await_marks("at0", "at1")
    (lab / "hold").unlink()
    slurm(f"scancel --batch --signal=USR1 {job}")
    assert (slurm.await_end(job)[0], slurm.field(job, "Restarts")) == ("COMPLETED", "1")
    assert take_results(lab) == ([0, 10], calm)


@pytest.mark.parametrize(("mebibytes", "is_kept"), [(20, True), (150, False)])
def test_state_that_would_not_fit_in_the_cgroup_is_refused_and_the_job_completes(lab, mebibytes, is_kept):
    script = lab.script(f"""
        import rankwarden
        state = rankwarden.keep_state(things={{"data": b"x" * ({mebibytes} << 20)}})
        for _ in range(3):
            state.commit()
    """)
    with memory_limit(lab.folder.name, 400) as cgroup:
        require(cgroup, "a memory cgroup")
        enter = ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"]
        job = lab.run("--state-interval=1", "--no-cgroup", script, prefix=enter)
    assert (job.status, "which is too much of the" not in job.stderr) == (0, is_kept)


def test_a_full_disk_leaves_the_last_lifes_state_whole(lab):
    require_root()
    script = lab.script("""
        import rankwarden
        state = rankwarden.keep_state(things={"data": b"x" * (5 << 20)})
        note(state.step)
        state.commit()
        sys.exit(3)
    """)
    (lab / "disk").mkdir()
    lives = f"mount -t tmpfs -o size=8M none disk && for _ in 1 2 3; do rankwarden run --state-dir disk {script}; done"
    done = lab.call("unshare", "--mount", "sh", "-c", f"{lives}; find disk -type f")
    assert (lab.notes, done.stderr.count("No space left on device"), len(done.stdout.split())) == (
        ["0", "1", "1"],
        2,
        1,
    )
