"""`--on-event`."""

import http.server
import json
import os
import signal
import sys
import threading

import pytest

from harness import ROOT, descendants, wait_for

KEEP = "cat >>told"


def hook(line):
    return f"--on-event=sh -c '{line}'"


def told(lab):
    lines = (lab / "told").read_text().splitlines(keepends=True) if (lab / "told").exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def events(lab):
    return [each["event"] for each in told(lab)]


def test_each_event_is_told_in_order(lab):
    script = lab.script("""
        import rankwarden
        for step in range(1, 6):
            rankwarden.heartbeat(step)
            time.sleep(0.1)
        await_mark("go")
        rankwarden.heartbeat(6)
        await_mark("fail")
        if ATTEMPT == 0:
            raise ValueError("$(touch oops)\\nsecond line")
    """)
    line = f"{KEEP}; echo ${{event}} $RANKWARDEN_EVENT $RANK$RANKWARDEN_PROBE$PYTHONPATH; setsid sleep 1000 &"
    job = lab.start("--hang-warning=1", "--max-restarts=1", hook(line), script, env={"RANK": "3", "PYTHONPATH": ""})
    for event, mark in (("stalled", "go"), ("recovered", "fail")):
        wait_for(lambda event=event: event in events(lab), event)
        (lab / mark).touch()
    assert (job.wait().status, job.stdout, descendants()) == (0, "", [])
    assert events(lab) == ["started", "stalled", "recovered", "failed", "restarted", "finished"]
    assert (job.run_dir / "logs/.on_event/stdout.log").read_text() == "".join(f"{e} {e}\n" for e in events(lab))
    _, stalled, _, failed, restarted, finished = told(lab)
    assert [(each["attempt"], each["step"]) for each in (stalled, failed, restarted)] == [(0, 5), (0, 6), (1, 6)]
    assert (failed["will_restart"], failed["culprit"]) == (True, job.result["history"][0]["culprit"])
    assert failed["message"].endswith("ValueError: $(touch oops)")
    assert (finished["result"], finished["run_dir"]) == (job.result, str(job.run_dir))


def test_a_hook_that_hangs_holds_up_no_restart_and_still_hears_of_the_end(lab):
    script = lab.script("on_term(lambda: None); ATTEMPT < 2 and sys.exit(3); mark('up'); idle()")
    flags = "--max-restarts=2", "--max-backoff=0", "--stop-deadline=20", hook(f"{KEEP}; exec sleep 1000")
    job = lab.start(*flags, script)
    lab.await_marks("up")
    wait_for(lambda: events(lab) == ["started"])
    assert (job.signal(signal.SIGTERM).wait().status, descendants()) == (-signal.SIGTERM, [])
    assert [(each["event"], each["attempt"]) for each in told(lab)] == [("started", 0), ("failed", 1), ("finished", 2)]
    assert job.stderr.count("on_event did not succeed") == 1


def test_a_stop_deadline_cuts_the_wait_for_a_hook_short(lab):
    script = lab.script("on_term(idle); mark('up'); idle()")
    job = lab.start("--stop-deadline=4", hook(f"{KEEP}; exec sleep 1000"), script)
    lab.await_marks("up")
    job.signal(signal.SIGTERM).wait()
    assert events(lab) == ["started", "finished"]
    # Without the deadline, it would get 5 s from the job's end.
    assert job.events()[-1]["time"] < job.events("job_finished")[0]["time"] + 4


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("./missing", "cannot run ./missing"),
        (["sh", "-c", "echo no route >&2; exit 7"], "it ended with status 7: no route"),
        ("yes", "it was killed after 0.3 s"),
    ],
)
def test_a_bad_hook_is_an_open_warning_and_changes_nothing(lab, command, problem):
    job = lab.up(("rank", "await_mark('go')", {}), on_event={"command": command, "timeout": "300ms"})
    job.await_event("on_event_failed")
    assert f"on_event is failing: {problem}" in lab.rankwarden("ls").stdout
    (lab / "go").touch()
    assert (job.wait().status, job.stdout, job.stderr.count(problem)) == (0, "", 1)
    assert sum(path.stat().st_size for path in job.run_dir.glob("logs/.on_event/*")) < 100_000


def test_a_backlog_loses_its_oldest_events(lab):
    line = f"until [ -e go ]; do sleep 0.05; done; {KEEP}"
    flags = "--max-restarts=55", "--max-backoff=0", "--ranks-store=rank0", "--no-python", hook(line)
    job = lab.start(*flags, "sh", "-c", "[ $RANKWARDEN_ATTEMPT = 55 ] && exec sleep 1000")
    job.await_event("attempt_started", 56)
    (lab / "go").touch()
    wait_for(lambda: told(lab)[-1:] and told(lab)[-1]["attempt"] == 55)
    assert events(lab) == ["started", *["failed", "restarted"] * 50]
    assert job.events("on_event_works")
    job.signal(signal.SIGTERM).wait()


@pytest.mark.parametrize(("victim", "last"), [("supervisor", ["failed", "finished"]), ("guardian", ["finished"])])
def test_the_end_is_told_after_sigkill(lab, victim, last):
    job = lab.start("--no-python", hook(f"{KEEP}; setsid sleep 1000 &"), "sleep", 1000)
    wait_for(lambda: events(lab))
    os.kill(job.supervisor_pid if victim == "supervisor" else job.pid, signal.SIGKILL)
    job.wait()
    wait_for(lambda: not descendants())
    assert (events(lab), told(lab)[-1]["result"]) == (["started", *last], job.result)


def test_check_knows_of_it(lab):
    checked = lab.rankwarden("check", lab.job_file(("rank", "", {}), on_event="./missing ${event}"))
    assert "on_event: there is no program ./missing" in checked.stderr and "takes 35 s" in checked.stdout
    refused = lab.rankwarden("check", lab.job_file(("rank", "", {}), on_event="echo ${rank}"))
    assert (refused.returncode, "on_event: ${rank} is not a placeholder" in refused.stderr) == (2, True)


def test_the_example_posts_to_a_webhook(lab):
    posts, answers = [], [503, 200, 404]

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(answers.pop(0))
            self.end_headers()

    example = f"--on-event={sys.executable} {ROOT}/examples/chat_webhook.py failed finished"
    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever).start()
        env = {"CHAT_WEBHOOK_URL": f"http://127.0.0.1:{server.server_port}/secret", "no_proxy": "*"}
        try:
            job = lab.run(example, lab.script("raise ValueError('<!channel> @all')"), env=env)
        finally:
            server.shutdown()
    first, again, last = posts
    assert first == again and "ValueError: &lt;!channel&gt; @\N{ZERO WIDTH SPACE}all" in first
    assert last.startswith("job failed after")
    assert "the webhook answered 404" in job.stderr and "secret" not in job.stderr
    unset = lab.call(sys.executable, ROOT / "examples/chat_webhook.py", env={"CHAT_WEBHOOK_URL": ""})
    assert (unset.returncode, "set CHAT_WEBHOOK_URL" in unset.stderr) == (1, True)
