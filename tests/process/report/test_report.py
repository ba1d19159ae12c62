"""`rankwarden report` and `--metrics-port`."""

import json
import os
import signal
import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from harness import orderly, role, wait_for

TRAINER = """
    import rankwarden
    on_term(lambda: time.sleep(0.3))
    for step in range(10**6):
        rankwarden.heartbeat(step)
        time.sleep(0.01)
        if RANK == 1 and ATTEMPT == 0 and (HERE / "fail").exists():
            raise ValueError("\\x1b[2J[bold]bad\\x1b]0;title\\x07 batch")
"""


def fail_once(lab, *flags):
    job = lab.up(orderly("sink", kind="sink"), role("trainer", TRAINER, count=2), max_restarts=1, flags=flags)
    job.await_event("group_progressed")
    (lab / "fail").touch()
    job.await_event("group_progressed", 2)
    return job


def test_the_report_accounts_for_a_restart_and_shows_the_stop_order(lab):
    job = fail_once(lab)
    assert json.loads(lab.rankwarden("report", "--json").stdout)["state"] == "running"
    job.signal(signal.SIGTERM).wait()
    report = json.loads(lab.rankwarden("report", "--json").stdout)
    first, second = report["attempts"]
    assert (first["culprit"]["rank"], second["culprit"], second["recovery"]) == (1, None, None)
    assert first["recovery"]["stopping"] >= 0.3
    assert abs(sum(first["recovery"].values()) - (second["first_step"] - first["failed"])) < 0.01
    trained = first["failed"] - first["first_step"] + second["halted"] - second["first_step"]
    assert abs(report["training_share"] - trained / report["duration"]) < 0.01
    assert [life["role"] for life in report["processes"]] == ["sink", *["trainer"] * 4]

    text = lab.rankwarden("report").stdout
    assert "ValueError: [bold]bad batch" in text and "\x1b" not in text + job.stderr.partition("attempt 0 failed")[2]
    assert [line.split()[0] for line in text.partition("in order:\n")[2].splitlines()] == ["trainer", "sink"]


def test_the_report_counts_the_steps_since_a_scripts_own_checkpoint_as_lost(lab):
    script = lab.script("""
        import rankwarden
        for step in range(21, 41) if ATTEMPT else range(1, 28):
            rankwarden.heartbeat(step)
        while (HERE / "run/events.jsonl").read_text().count("group_progressed") <= ATTEMPT:
            time.sleep(0.01)
        sys.exit(0 if ATTEMPT else 3)
    """)
    lab.run("--max-restarts=1", script, run_dir=lab / "run")
    report = json.loads(lab.rankwarden("report", "--json").stdout)
    assert (report["steps_lost"], report["condition"]) == (7, "doubtful") and report["time"]["repeated"] > 0
    assert abs(sum(report["time"].values()) - report["duration"]) < 0.001
    assert f"healthy? {report['summary']}" in lab.rankwarden("report").stdout


def test_a_page_that_cannot_be_written_is_an_error_of_one_line(lab):
    lab.run(lab.script(""))
    refused = lab.rankwarden("report", "--html", "nowhere/page.html")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)


def test_metrics_follow_the_job(lab):
    job = fail_once(lab, "--metrics-port=0")
    served = job.await_event("metrics_served")
    assert served["address"] == "127.0.0.1"

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{served['port']}/metrics"
        ) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {
            (each.name.removeprefix("rankwarden_"), *each.labels.values()): each.value
            for f in families
            for each in f.samples
        }

    with socket.create_connection(("127.0.0.1", served["port"])):
        seen = scrape()
    assert (seen["state", "running"], seen["state", "failed"], seen["attempts_total",]) == (1, 0, 2)
    assert (seen["failures_total", "exception"], seen["failures_total", "oom"]) == (1, 0)
    assert seen["recovery_seconds_count", "first_step"] == 1 and seen["recovery_seconds_sum", "ready"] >= 0.3
    assert (seen["processes", "trainer"], seen["processes", "sink"]) == (2, 1)
    assert seen["memory_bytes", "trainer"] > seen["memory_bytes", "sink"] > 0 < seen["cpu_seconds_total", "trainer"]
    wait_for(lambda: scrape().get(("steps", "trainer"), 0) > seen.get(("steps", "trainer"), 0))
    taken = lab.run(f"--metrics-port={served['port']}", lab.script(""))
    assert taken.status == 2 and "--metrics-port" in taken.stderr
    job.signal(signal.SIGTERM).wait()


def test_only_the_first_and_the_latest_attempts_keep_their_logs(lab):
    script = lab.script("""
        print("out")
        (Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parent / "mine").touch() if ATTEMPT == 2 else None
        sys.exit(1)
    """)
    job = lab.run("--max-restarts=6", "--max-backoff=0", "--log-attempts=2", script)
    files = sorted(f"{path.parts[-3]}/{path.name}" for path in (job.run_dir / "logs/default").glob("*/0/[!.]*"))
    assert sorted(os.listdir(job.run_dir / "logs/default")) == [f"attempt_{each}" for each in (0, 2, 5, 6)]
    assert files == ["attempt_0/stdout.log", "attempt_2/mine", "attempt_5/stdout.log", "attempt_6/stdout.log"]
