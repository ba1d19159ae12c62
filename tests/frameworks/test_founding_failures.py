"""The five failures that the project was built to fix. Each is also run with the fix off, to show the fault.

The gRPC half of the first is in `process/warm/test_pools.py`, since it needs no environment of its own.
"""

import json
import signal

import pytest

from environments import programs_of
from harness import wait_for
from training import ENDLESS, await_steps, kill, start, steps

READ_AIM = """
import json, sys
from aim import Repo, Run
from aim.sdk.index_manager import RepoIndexManager
repo, runs = Repo(sys.argv[1]), []
for name in repo.list_all_runs():
    RepoIndexManager.get_index_manager(repo).index(name)
for name in repo.list_all_runs():
    run = Run(name, repo=repo, read_only=True)
    points = [int(step) for metric in run.metrics() if metric.name == "loss" for step in metric.data.indices_list()]
    runs.append({"points": len(points), "closed": run.end_time is not None})
print(json.dumps(runs))
"""


def aim_runs(lab, job):
    read = lab.call(programs_of("lightning") / "python", "-c", READ_AIM, job.run_dir, env={"HOME": str(lab.folder)})
    assert read.returncode == 0, read.stderr
    return json.loads(read.stdout.splitlines()[-1])


def test_f1_every_point_is_stored_and_the_run_closed_after_success(lab):
    job = start(lab, "lightning", "lightning-aim").wait()
    assert aim_runs(lab, job) == [{"points": 60, "closed": True}]


def test_f1_every_point_is_stored_and_the_runs_closed_after_a_restart_and_sigterm(lab):
    job = start(lab, "lightning", "lightning-aim", env=ENDLESS)
    await_steps(job, 15)
    kill(lab, job, "trainer", 1)
    await_steps(job, 15, attempt=1)
    job.signal(signal.SIGTERM).wait()
    runs = aim_runs(lab, job)
    assert all(run["closed"] for run in runs)
    assert sorted(run["points"] for run in runs) == sorted(len(steps(job, attempt)) for attempt in (0, 1))


def test_f1_control_a_server_that_goes_before_the_ranks_leaves_the_run_open(lab):
    job = start(
        lab,
        "lightning",
        "lightning-aim",
        "--grace=5",
        env=ENDLESS,
        change=lambda text: text.replace("shield = true", 'on_failure = "ignore"'),
    )
    await_steps(job, 15)
    job.signal_every_process(signal.SIGTERM)
    wait_for(lambda: any(entry["role"] == "tracker" for entry in job.events("process_exited")))
    job.wait()
    assert aim_runs(lab, job) != [{"points": len(steps(job)), "closed": True}] or job.result["cut_short"]


RPC_IN_FLIGHT = """
    import torch
    from torch.distributed import rpc
    rpc.init_rpc(f"w{RANK}", rank=RANK, world_size=2)
    calls = [rpc.rpc_async(f"w{1 - RANK}", time.sleep, args=(0.05,)) for _ in range(200)]
    calls[0].wait()
"""


@pytest.mark.parametrize("cured", [True, False])
def test_f2_a_script_that_ends_with_rpc_calls_in_flight(lab, cured):
    """The abort is a race, so the run with the fix off is tried several times."""
    script = lab.script(RPC_IN_FLIGHT)
    jobs = (
        lab.run("--probe" if cured else "--no-probe", "--nproc-per-node=2", script) for _ in range(3 if cured else 10)
    )
    assert all(job.status == 0 for job in jobs) == cured


@pytest.mark.parametrize("cured", [True, False])
def test_f3_a_parameter_server_that_is_late(lab, cured):
    """The server is delayed until the trainers have started, or until it is clear that they are waiting for it."""

    def change(text):
        late = f'["sh", "-c", "echo held; until [ -e {lab / "go"} ]; do sleep 0.1; done; exec python paddle_ps.py"]'
        return text.replace('"python paddle_ps.py"', late + '\nready = { log = "held" }' * (not cured), 1)

    job = start(lab, "paddle-ps", "paddle-ps", "--max-restarts=0", change=change)
    if cured:
        wait_for(lambda: "held" in job.stdout)
        assert [entry["role"] for entry in job.events("process_started")] == ["server"]
        (lab / "go").touch()
    assert job.wait().result["outcome"] == ("completed" if cured else "failed")
    assert cured or job.culprit["role"] == "trainer"


@pytest.mark.parametrize("cured", [True, False])
def test_f4_a_horovod_rank_that_stops_early(lab, cured):
    flags = ["--probe" if cured else "--no-probe", "--max-restarts=0"]
    culprit = start(lab, "horovod", "horovod", *flags, env={"EXAMPLE_LEAVE_AT": "10"}).wait().culprit
    if cured:
        assert (culprit["rank"], culprit["cause"]) == (0, "early_exit")
    else:
        assert culprit["cause"] != "early_exit" and "Horovod has been shut down" in str(culprit)


@pytest.mark.parametrize("cured", [True, False])
def test_f5_tensorflows_servers_die_one_after_the_other(lab, cured):
    """With the fix off, the chief then crashes or hangs, and is named as the culprit."""

    def change(text):
        return text if cured else text.replace('kind = "rpc"', 'kind = "rpc"\non_failure = "ignore"')

    job = start(lab, "tensorflow", "tensorflow-ps", "--max-restarts=0", "--hang-timeout=15", env=ENDLESS, change=change)
    await_steps(job, 10)
    kill(lab, job, "worker", 1)
    if not cured:
        job.await_event("process_given_up")
        await_steps(job, len(steps(job)) + 10)
        kill(lab, job, "ps", 0)
    culprit = job.wait().culprit
    assert (culprit["role"], culprit["cause"]) in (
        [("worker", "signal")] if cured else [("chief", "hang"), ("chief", "unknown")]
    )
