"""The srun command, and how Slurm's answers are read. `tests/system` runs them on real clusters."""

import pytest

from rankwarden.hosts.slurm import queries, srun
from rankwarden.hosts.slurm.queries import Component
from rankwarden.plan.errors import PlanError

JOB = {"SLURM_JOB_ID": "7"}
TWO_NODES = Component("7", ("a", "b"), gpus=(4, 4))
RECORD = """JobId=7 ArrayJobId=5 ArrayTaskId=2 JobName=x HetJobOffset=3 NodeList=wrong
   JobState=SIGNALING Reason=None Dependency=(null)
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   PreemptEligibleTime=2026-01-01T10:00:00 PreemptTime=None
   ReqNodeList=(null) ExcNodeList=z
   NodeList=a[1-3]
   BatchHost=a1
     Nodes=a[1-2] CPU_IDs=0-7 Mem=800 GRES=gpu:a100:2(IDX:0,2),gpu:1g.5gb:1(IDX:3),nic:1(IDX:0)
     Nodes=a3 CPU_IDs=0-7 Mem=800 GRES=gpu:2(IDX:0-1),gpumem:9(CNT:9)
   TresPerNode=gres/nic:1
"""


def options(arguments="", component=TWO_NODES, environ=JOB):
    words = srun.read_arguments([arguments])
    return srun.command(srun.parts_of([component], words), words, ["task"], environ)


def test_a_record_is_read_whatever_the_job_is_called():
    other_task = RECORD.replace("JobId=7 ArrayJobId", "JobId=8 ArrayJobId")
    [job] = queries.components_in(other_task + RECORD, JOB)
    assert (job.name, job.nodes, job.gpus, job.gres) == ("5_2", ("a1", "a2", "a3"), (3, 3, 2), ("nic:1",))
    assert (job.may_requeue, job.is_preempted, job.batch_host) == (True, False, "a1")


@pytest.mark.parametrize(
    ("answer", "is_ending"),
    [
        *((f"7 {state}\n", False) for state in ("RUNNING", "SIGNALING", "RESIZING", "SUSPENDED")),
        ("7 RUNNING\n8 RUNNING\n", False),
        ("17 RUNNING\n7 COMPLETING\n", True),
        ("8 COMPLETING\n", None),
        ("", None),
    ],
)
def test_only_this_jobs_own_end_shortens_the_grace(answer, is_ending):
    assert queries.is_ending(answer, JOB) is is_ending


def test_a_users_filters_do_not_reach_squeue():
    assert queries.state_query(JOB | {"SQUEUE_NAMES": "x"})[:4] == ["env", "-u", "SQUEUE_NAMES", "squeue"]


def test_requests_by_the_task_are_hidden_from_srun_and_amounts_are_given_back():
    amounts = {"SLURM_CPUS_PER_TASK": "2", "SRUN_CPUS_PER_TASK": "2", "SLURM_GPUS_PER_TASK_HET_GROUP_1": "1"}
    environ = srun.environment(JOB | amounts | {"SLURM_NTASKS_PER_GPU": "2", "SLURM_OOM_KILL_STEP": "1"})
    assert {name for name in environ if name.startswith("S")} == {"SLURM_JOB_ID", "SLURM_OOM_KILL_STEP"}
    srun.restore_variables(environ)
    assert environ == JOB | amounts | {"SLURM_OOM_KILL_STEP": "0"}


def test_the_users_requests_replace_ours():
    assert {"--whole", "--gres=gpu:4", "--ntasks=2"} <= set(options())
    assert not {"--whole", "--gres=gpu:4", "--ntasks=2"} & set(options("-c4 --gpus-per-node 2 -N 1"))


def test_the_step_shares_with_the_shell_that_started_it():
    assert "--overlap" in options(environ=JOB | {"SLURM_PTY_PORT": "1"}) and "--overlap" not in options()


@pytest.mark.parametrize(
    "arguments",
    [
        "'",
        "hostname",
        "-l : -l",
        "-l --",
        "-n4",
        "--ntasks-per-node 2",
        "--pty",
        "--export=NONE",
        "-N3",
        "--het-group=1",
    ],
)
def test_arguments_that_would_break_the_step_are_refused(arguments):
    with pytest.raises(PlanError, match="--srun-args"):
        options(arguments)
