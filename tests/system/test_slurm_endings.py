"""Preemption with GraceTime, and nodes that Slurm loses."""

import json
import shutil
from pathlib import Path

from harness import wait_for
from sandbox import WRAPPER

#: Idles in its first attempt, and saves on SIGTERM. It completes in any later attempt or life.
TRAINER = """
    JOB, LIFE = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
    note(f"{LIFE} {ATTEMPT} {RANK} {os.uname().nodename}")
    def save():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        mark(f"saved-{JOB}")
    if LIFE == ATTEMPT == 0:
        on_term(save)
        mark(f"up-{JOB}-{RANK}")
        idle()
"""


def cut_power(slurm, node):
    """No packet leaves the node, and then all its processes die."""
    slurm(f"ip link set port{node} down")
    slurm.attempt(f"kill -KILL $(ip netns pids node{node})")


def mark_down(slurm, node):
    """As Slurm does after SlurmdTimeout."""
    slurm(f"scontrol update nodename=node{node} state=down reason=test")


def with_scontrol(lab, edit):
    """An option for sbatch, by which scontrol's answers go through a command."""
    script = f'#!/bin/bash\nset -o pipefail\n{shutil.which("scontrol")} "$@" | {edit}'
    Path(lab.file("bin/scontrol", script)).chmod(0o755)
    return f"--export=ALL,PATH={lab / 'bin'}:$PATH"


def started(lab, slurm, request, flags, ranks):
    job = slurm.submit(request, WRAPPER, "run --node-timeout 4", flags, lab.script(TRAINER))
    lab.await_marks(*(f"up-{job}-{rank}" for rank in range(ranks)))
    return job


def test_a_job_that_saves_within_gracetime_ends_as_its_partition_says(lab, boot_each_slurm):
    slurm = boot_each_slurm(2, grace_time=600)
    jobs = [started(lab, slurm, f"-N1 --exclusive --partition={name}", "", ranks=1) for name in ("main", "once")]
    slurm.submit("-N2 --exclusive --partition=urgent --open-mode=append --wrap=true")
    lab.await_marks(*(f"saved-{job}" for job in jobs))
    assert slurm.await_end(jobs[0]) == ("COMPLETED", "0:0")
    assert slurm.await_end(jobs[1])[0] in ("FAILED", "PREEMPTED")
    assert [slurm.field(job, "Restarts") for job in jobs] == ["1", "0"]
    # No SIGKILL follows the first SIGTERM of GraceTime.
    assert "will kill the job" not in (lab / "slurm.out").read_text()


def test_a_failure_after_a_preemption_is_not_taken_for_another(lab, boot_each_slurm):
    slurm = boot_each_slurm(1, grace_time=600)
    script = lab.script("if 'SLURM_RESTART_COUNT' in os.environ: sys.exit(7)\nmark('up'); idle()")
    job = slurm.submit("--exclusive", WRAPPER, "run", script)
    lab.await_marks("up")
    slurm.submit("--exclusive --partition=urgent --open-mode=append --wrap=true")
    assert slurm.await_end(job) == ("FAILED", "7:0")
    assert slurm.field(job, "Restarts") == "1"


def test_gracetime_is_outwaited_where_the_sites_rule_is_unknown(lab, boot_slurm):
    """As with preemption by QOS, which needs a database."""
    slurm = boot_slurm(1, grace_time=6)
    job = started(lab, slurm, f"--exclusive {with_scontrol(lab, 'sed s/partition_prio/qos/')}", "", ranks=1)
    slurm.submit("--exclusive --partition=urgent --open-mode=append --wrap=true")
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert (lab / f"saved-{job}").exists() and slurm.field(job, "Restarts") == "1"
    assert "requeueing" not in (lab / "slurm.out").read_text()


def test_ranks_that_exit_0_as_gracetime_begins_are_not_taken_to_have_finished(lab, boot_slurm):
    """A real preemption gets to a rank first only by chance, so here scontrol merely reports one."""
    slurm = boot_slurm(1, slurm="")
    script = lab.script("""
        if "SLURM_RESTART_COUNT" not in os.environ:
            mark("edit.sed", "s/PreemptTime=None/PreemptTime=1/")
    """)
    job = slurm.submit(with_scontrol(lab, f"sed -f {lab.file('edit.sed', '')}"), WRAPPER, "run", script)
    wait_for(lambda: (lab / "slurm.out").exists() and "requeueing" in (lab / "slurm.out").read_text(), "a requeue")
    (lab / "edit.sed").write_text("")
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert slurm.field(job, "Restarts") == "1"


def test_a_job_in_the_state_signaling_keeps_its_grace_and_is_requeued(lab, boot_each_slurm):
    slurm = boot_each_slurm(1)
    job = started(lab, slurm, "-N1", "--run-dir run --warning-signal TERM", ranks=1)
    batch = slurm("ps -ww -eo pid,args --sort=pid | awk '/[r]ankwarden slurm run/ { print $1; exit }'")
    # The state lasts until the node has acknowledged the SIGCONT.
    slurm(f"kill -STOP $(cat /run/slurm-sandbox/node1.pid); scancel --full --signal=CONT {job}")
    wait_for(lambda: slurm(f"squeue --noheader --format=%T --jobs={job}") == "SIGNALING", "the state SIGNALING")
    slurm(f"kill -TERM {batch}")
    wait_for(lambda: "requeueing" in (lab / "slurm.out").read_text(), "the decision on a requeue")
    slurm("kill -CONT $(cat /run/slurm-sandbox/node1.pid)")
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert slurm.field(job, "Restarts") == "1"
    assert "will kill the job" not in (lab / "slurm.out").read_text()


def test_a_spare_stands_in_for_a_node_that_slurm_has_lost(lab, boot_each_slurm):
    slurm = boot_each_slurm(3)
    job = started(lab, slurm, "-N3 --gpus-per-task=1 --ntasks-per-node=2", "--nnodes 2 --max-restarts 1", ranks=2)
    cut_power(slurm, 2)
    mark_down(slurm, 2)
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert sorted(lab.notes) == ["0 0 0 node1", "0 0 1 node2", "0 1 0 node1", "0 1 1 node3"]


def test_a_job_that_cannot_do_without_a_lost_node_is_requeued(lab, boot_slurm):
    slurm = boot_slurm(3)
    job = started(lab, slurm, "-N2", "", ranks=2)
    cut_power(slurm, 2)
    wait_for(lambda: list(lab.folder.glob("state/rankwarden/jobs/*/result.json")), "the first node's result")
    mark_down(slurm, 2)
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert sorted(lab.notes)[2:] == ["1 0 0 node1", "1 0 1 node3"]


def test_a_job_whose_batch_script_dies_with_its_node_is_requeued(lab, boot_slurm):
    slurm = boot_slurm(3)
    job = started(lab, slurm, "-N2", "", ranks=2)
    cut_power(slurm, 1)
    [result] = wait_for(lambda: list(lab.folder.glob("state/rankwarden/jobs/*/result.json")), "the other's result")
    assert json.loads(result.read_text())["culprit"]["cause"] == "node_lost"
    mark_down(slurm, 1)
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert sorted(lab.notes)[2:] == ["1 0 0 node2", "1 0 1 node3"]


def test_a_job_whose_first_supervisor_is_killed_fails_without_a_wait_or_a_requeue(lab, boot_slurm):
    slurm = boot_slurm(2)
    job = started(lab, slurm, "-N2", "--run-dir run", ranks=2)
    first = json.loads((lab / "run/events.jsonl").read_text().splitlines()[0])
    slurm(f"kill -KILL {first['supervisor_pid']}")
    assert slurm.await_end(job)[0] == "FAILED"
    assert slurm.field(job, "Restarts") == "0"
