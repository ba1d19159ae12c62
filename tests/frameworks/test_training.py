"""Each framework really trains, survives a killed process, and stops with nothing left."""

import signal

import pytest

from harness import ROOT, wait_for
from training import ENDLESS, OFFLINE, await_steps, kill, start, steps, variables

#: Job file -> its environment, and the role and rank to kill.
JOBS = {
    "lightning-aim": ("lightning", "trainer", 1),
    "transformers": ("transformers", "trainer", 1),
    "paddle-ps": ("paddle-ps", "server", 0),
    "paddle-collective": ("paddle", "trainer", 1),
    "horovod": ("horovod", "trainer", 1),
    "tensorflow-ps": ("tensorflow", "ps", 0),
    "tensorflow-mirrored": ("tensorflow", "worker", 1),
    "jax": ("jax", "trainer", 1),
}
RESUMING = ("lightning-aim", "transformers")


@pytest.mark.parametrize("config", JOBS)
def test_a_clean_training_completes_and_its_loss_falls(lab, config):
    result = (job := start(lab, JOBS[config][0], config).wait()).result
    assert (result["outcome"], result["attempts"], result["cut_short"]) == ("completed", 1, [])
    losses = [loss for _, loss in steps(job)]
    assert len(losses) == 60 and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("config", JOBS)
def test_a_killed_process_is_the_culprit_and_the_restarted_job_stops_on_sigterm(lab, config):
    environment, role, rank = JOBS[config]
    # With this grace, the test times out unless every surviving process stops promptly.
    job = start(lab, environment, config, "--grace=1h", env=ENDLESS)
    await_steps(job, 15)
    pid = kill(lab, job, role, rank)
    await_steps(job, 5, attempt=1)
    result = job.signal(signal.SIGTERM).wait().result
    (failure,) = result["history"]
    assert [failure["culprit"][key] for key in ("role", "rank", "pid", "cause")] == [role, rank, pid, "signal"]
    assert (result["outcome"], result["attempts"]) == ("stopped", 2)
    assert (steps(job, 1)[0][0] > 10) == (config in RESUMING)


def test_torch_rpc_restarts_when_its_server_is_killed_and_stops_on_sigterm(lab):
    job = start(
        lab,
        None,
        "torch-rpc",
        "--grace=1h",
        change=lambda text: text.replace("trainer.py", "trainer.py --steps 1000000"),
    )
    records = job.run_dir / "records.txt"
    for attempt in (0, 1):
        job.await_event("group_ready", attempt + 1)
        seen = records.read_text().count("step 5 ") if attempt else 0
        wait_for(lambda seen=seen: records.exists() and records.read_text().count("step 5 ") >= seen + 2)
        kill(lab, job, "ps", 0) if attempt == 0 else job.signal(signal.SIGTERM)
    result = job.wait().result
    assert (result["outcome"], [each["culprit"]["role"] for each in result["history"]]) == ("stopped", ["ps"])


def test_an_accelerate_script_runs_unchanged_and_resumes(lab):
    python = variables(lab, "transformers")["PATH"].partition(":")[0] + "/python"
    script = ROOT / "examples/frameworks/accelerate_loop.py"
    words = ["--nproc-per-node=2", "--max-restarts=1", script, "--steps=200", "--step-time=0.02"]
    job = lab.start(*words, prefix=OFFLINE, env={"PYTHON_EXEC": python})
    await_steps(job, 15)
    kill(lab, job, "default", 1)
    assert (job.wait().status, job.result["history"][0]["culprit"]["rank"]) == (0, 1)
    assert steps(job, 1)[0][0] > 10 and steps(job, 1)[-1][1] < steps(job)[0][1] / 2


def test_horovod_ranks_have_their_own_stacks_and_each_cleans_up(lab):
    job = start(lab, "horovod", "horovod", env=ENDLESS)
    await_steps(job, 5)
    stacks = lab.rankwarden("stacks", "--no-native", job.run_dir).stdout
    assert "horovod_train.py" in stacks and any(word in stacks for word in ("rank 1", "ranks 0, 1"))
    # MPICH catches USR1 in each rank. No rank catches USR2, although mpirun catches it to pass it on.
    job.signal(signal.SIGUSR1).await_event("signal_forwarded")
    job.signal(signal.SIGUSR2).await_event("signal_unwanted")
    await_steps(job, len(steps(job)) + 5)
    assert job.signal(signal.SIGTERM).wait().result["cut_short"] == []
    assert sorted(path.name for path in job.run_dir.glob("horovod-*.pt")) == ["horovod-0.pt", "horovod-1.pt"]


def test_lightning_takes_its_ranks_from_us_under_slurm(lab):
    script = lab.script("""
        import lightning
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
        environment = trainer.strategy.cluster_environment
        note(f"{environment.global_rank()} {environment.world_size()}")
    """)
    one_task = {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "train"}
    python = variables(lab, "lightning")["PATH"].partition(":")[0] + "/python"
    assert lab.run("--nproc-per-node=2", script, prefix=OFFLINE, env=one_task | {"PYTHON_EXEC": python}).status == 0
    assert sorted(lab.notes) == ["0 2", "1 2"]
