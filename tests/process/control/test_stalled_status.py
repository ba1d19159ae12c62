"""`ls` and `status` of a real job that stalls, fails and restarts."""

import json
import os
import signal
import time

from harness import wait_for
from rankwarden.report.health import latest_health


def test_a_job_is_shown_as_stalled_running_restarting_and_silent(lab):
    script = lab.script("""
        import rankwarden
        on_term(lambda: await_mark("saved"))
        for step in range(1, 6):
            rankwarden.heartbeat(step)
            time.sleep(0.1)
        await_mark("go")
        while not (RANK == 1 and ATTEMPT == 0 and (HERE / "fail").exists()):
            rankwarden.heartbeat(step := step + 1)
            time.sleep(0.02)
        raise ValueError("bad batch")
    """)
    job = lab.start("--nproc-per-node=2", "--hang-warning=1", "--max-restarts=1", script, "a b")

    def status():
        return json.loads(lab.rankwarden("status", "--json").stdout)

    still = job.await_event("group_still")
    seen = status()
    assert (seen["state"], seen["step"], seen["stalled_since"]) == ("stalled", 5, still["time"] - still["seconds"])
    assert seen["command"].endswith("job.py 'a b'")
    terminal = lab.terminal(columns=80)
    assert lab.start(command="ls", run_dir=None, terminal=terminal).wait().status == 0
    heading, row, *below = terminal.rows()
    assert (row.split()[2], row[heading.index("STEP")], below[-1].split()[:2]) == ("stalled", "5", ["stalled", "for"])

    wait_for(
        lambda: (line := latest_health(job.run_dir / "rank_health.jsonl")) and line.samples["default"][0].step == 5
    )
    os.kill(job.supervisor_pid, signal.SIGSTOP)
    (listed,) = json.loads(lab.rankwarden("ls", "--json").stdout)
    os.kill(job.supervisor_pid, signal.SIGCONT)
    assert (listed["state"], listed["step"]) == ("stalled", 5)
    assert [each["kind"] for each in listed["warnings"]] == ["supervisor_silent", "group_still"]

    (lab / "go").touch()
    job.await_event("group_moved")
    (lab / "fail").touch()
    job.await_event("stage_stopping")
    seen = status()
    assert (seen["state"], seen["warnings"], seen["stalled_since"]) == ("restarting", [], None)

    (lab / "saved").touch()
    wait_for(lambda: len(job.events("group_progressed")) == 2)
    job.signal(signal.SIGTERM).wait()
    shown = lab.rankwarden("status").stdout
    assert f"at step {job.events('job_finished')[0]['step']}," in shown and " ago: rank 1 (pid" in shown


PRINTS = """
    for line in range(20):
        print(line)
        time.sleep(0.15)
    mark("silent")
    await_mark("go")
    print("again")
    idle()
"""


def test_a_job_that_only_prints_is_stalled_until_its_next_line(lab):
    job = lab.start("--hang-warning=1", lab.script(PRINTS))
    lab.await_marks("silent")
    wait_for(lambda: len(job.events("group_still")) > len(job.events("group_moved")))
    assert " stalled " in lab.rankwarden("ls").stdout
    (lab / "go").touch()
    job.await_event("group_moved", len(job.events("group_still")))
    job.signal(signal.SIGTERM).wait()


def test_with_no_hang_warning_the_time_of_the_last_progress_is_known(lab):
    job = lab.start("--hang-warning=0", lab.script(PRINTS))
    lab.await_marks("silent")
    asked = time.time()
    seen = json.loads(lab.rankwarden("status", "--json").stdout)
    job.signal(signal.SIGTERM).wait()
    assert seen["state"] == "running" and seen["started"] + 2 < seen["last_progress"] < asked
