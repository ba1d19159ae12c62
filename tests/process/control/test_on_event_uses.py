"""`--on-event` with each way to start a job, and with commands that act on their own job."""

import json
import signal

import pytest
from lock_step import LOCK_STEP

from harness import descendants, wait_for


def told(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_under_exec_it_runs_where_exec_was_started_for_each_launch(lab):
    lab.script("")
    lab.file("hook.sh", 'cat >>told; echo "$RANKWARDEN_EXEC$PYTHONPATH" >>variables')
    line = "mkdir sub; cd sub; torchrun ../job.py; torchrun --no-python false"
    job = lab.start("--on-event=sh hook.sh", "--", "bash", "-c", line, command="exec", env={"PYTHONPATH": ""}).wait()
    events = told(lab / "told")
    assert [each["event"] for each in events] == ["started", "finished", "started", "failed", "finished"]
    assert (job.status, len({each["id"] for each in events}), (lab / "variables").read_text().strip()) == (1, 2, "")


@pytest.mark.parametrize("option", ["--on-event", "--on-finish"])
def test_exec_refuses_a_bad_placeholder_before_its_command_starts(lab, option):
    refused = lab.rankwarden("exec", option, "echo ${rank}", "--", "touch", "begun")
    assert (refused.returncode, "not a placeholder" in refused.stderr, (lab / "begun").exists()) == (2, True, False)


def test_it_can_look_at_its_own_job_and_stop_it_without_reading_stdin(lab):
    hook = """
        set -e
        [ $1 = finished ] || rankwarden status --json "$RANKWARDEN_JOB" >status.json
        rankwarden stop "$RANKWARDEN_RUN_DIR"
        touch $1.done
    """
    job = lab.run(f"--on-event=sh {lab.file('hook.sh', hook)} ${{event}}", "--no-python", "sleep", 1000)
    seen = json.loads((lab / "status.json").read_text())
    assert (job.result["outcome"], seen["id"], descendants()) == ("stopped", job.result["id"], [])
    assert (job.events("on_event_failed"), len(list(lab.folder.glob("*.done")))) == ([], 2)


@pytest.mark.sweep
def test_a_real_straggler_is_told_of(lab):
    script = lab.script(f"""{LOCK_STEP}
        while True:
            step(0.2 if RANK == 1 else 0.02)
    """)
    job = lab.start("--nproc-per-node=2", "--on-event=tee -a told", script)
    (slow,) = wait_for(lambda: told(lab / "told")[1:])
    assert (slow["event"], slow["role"], slow["rank"], slow["node"]) == ("straggler", "default", 1, 0)
    assert "rank 1" in slow["message"] and slow["step"] > 0
    job.signal(signal.SIGTERM).wait()
