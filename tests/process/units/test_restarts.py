"""When one process fails, the whole group stops and restarts."""

import json
import signal
import socket

import psutil
import pytest

from harness import ROOT, require_root

SERVE_THE_PORT = """
    import socket
    server = socket.socket()
    server.bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    server.listen()
"""


def test_one_failure_stops_the_rest_and_sets_the_exit_status(lab):
    script = lab.script("""
        mark(f"up{RANK}")
        if RANK == 2:
            await_mark("up0", "up1")
            print("the reason", file=sys.stderr)
            sys.exit(7)
        idle()
    """)
    job = lab.run("--nproc-per-node", 3, "--role", "trainer", script)
    result = job.result
    assert (job.status, result["version"], result["outcome"], result["exit_code"]) == (7, 1, "failed", 7)
    assert {key: job.culprit[key] for key in ("role", "rank", "node", "cause")} == {
        "role": "trainer",
        "rank": 2,
        "node": 0,
        "cause": "exit",
    }
    assert result["victims"] == [{"role": "trainer", "rank": 0}, {"role": "trainer", "rank": 1}]
    last_screen = job.stderr[job.stderr.index("job failed") :]
    assert all(text in last_screen for text in ("trainer rank 2", "the reason", "ranks 0, 1", str(job.run_dir)))


def test_death_by_a_signal_exits_128_plus_its_number(lab):
    job = lab.run(lab.script("os.kill(os.getpid(), signal.SIGBUS)"))
    assert (job.status, job.culprit["cause"]) == (128 + signal.SIGBUS, "signal")


def test_ten_jobs_at_once_get_ten_ports(lab):
    script = lab.script(SERVE_THE_PORT + "\n    mark(os.environ['RANKWARDEN_JOB']); await_mark('go')")
    jobs = [lab.start("--ranks-store=rank0", script) for _ in range(10)]
    lab.await_marks(*(job.await_event("job_started")["id"] for job in jobs))
    (lab / "go").touch()
    assert [job.wait().status for job in jobs] == [0] * 10
    assert not any(job.events("port_lost") for job in jobs)


def test_a_port_that_is_taken_gets_one_line(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = lab.run("--master-port", port, "--max-restarts", 3, lab.script("mark('ran')"))
    assert job.status == 1
    assert len(job.stderr.splitlines()) == 1
    assert f"port {port} is already in use" in job.stderr
    assert not (lab / "ran").exists()


def test_losing_the_race_for_a_port_costs_no_restart(lab):
    script = lab.script("""
        import torch.distributed as dist
        if not (HERE / "port").exists():
            mark("port", os.environ["MASTER_PORT"])
            await_mark("stolen")
        dist.init_process_group("gloo")
        print(os.environ["TORCHELASTIC_RESTART_COUNT"])
    """)
    job = lab.start("--ranks-store=rank0", script)
    with socket.create_server(("127.0.0.1", int(lab.await_marks("port")[0]))):
        (lab / "stolen").touch()
        job.wait()
    assert (job.status, job.stdout, job.result["attempts"], job.result["history"]) == (0, "0\n", 1, [])


def test_the_scripts_own_busy_port_is_an_ordinary_failure(lab):
    script = lab.script("import socket; note('ran'); socket.create_server(('127.0.0.1', int(sys.argv[1])))")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = lab.run(script, taken.getsockname()[1])
    assert (job.status, lab.notes) == (1, ["ran"])


@pytest.mark.sweep
def test_ten_crashes_of_a_gloo_job_each_get_a_working_group(lab):
    script = lab.script("""
        import torch, torch.distributed as dist
        if RANK == 1:
            mark(f"waiting{ATTEMPT}")
        else:
            await_mark(f"waiting{ATTEMPT}")
        dist.init_process_group("gloo")
        total = torch.tensor([RANK + 1.0 + ATTEMPT])
        dist.all_reduce(total)
        note(f"{ATTEMPT} {os.environ['MASTER_PORT']} {total.item()}")
        dist.barrier()
        if ATTEMPT < 10:
            os._exit(1) if RANK == ATTEMPT % 2 else idle()
    """)
    job = lab.run(
        "--nproc-per-node=2",
        "--max-restarts=10",
        "--max-backoff=0",
        script,
    )
    assert (job.status, job.result["attempts"]) == (0, 11)
    attempts, ports, totals = zip(*map(str.split, lab.notes), strict=True)
    assert [int(attempt) for attempt in attempts] == sorted([*range(11)] * 2)
    assert [float(total) for total in totals] == [3 + 2 * int(attempt) for attempt in attempts]
    assert all(ports[index] != ports[index + 2] for index in range(20))
    assert [past["culprit"]["rank"] for past in job.result["history"]] == [0, 1] * 5


def test_a_fatal_code_is_not_retried(lab):
    job = lab.run("--max-restarts", 5, "--fatal-exit-codes", "41,42", lab.script("sys.exit(42)"))
    assert (job.status, job.result["attempts"]) == (42, 1)
    assert "exit code 42 is fatal" in job.stderr


def test_attempts_that_die_young_back_off(lab):
    job = lab.run("--max-restarts", 4, "--no-python", "false")
    planned, started = job.events("restart_planned"), job.events("attempt_started")[1:]
    assert [entry["delay"] for entry in planned] == [0, 0.25, 0.5, 1]
    assert all(start["time"] - plan["time"] > plan["delay"] - 0.1 for plan, start in zip(planned, started, strict=True))
    assert (job.status, job.result["attempts"]) == (1, 5)


def test_a_stop_ends_the_back_off(lab):
    job = lab.start("--max-restarts", 100, "--no-python", "false")
    job.await_event("restart_planned", count=4)
    assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    names = [entry["event"] for entry in job.events()]
    assert "attempt_started" not in names[names.index("stop_requested") :]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["missing.py"], 127, "missing.py: No such file"),
        (["-m", "missing_module"], 127, "No module named missing_module"),
        (["--no-python", "missing-program"], 127, "missing-program: No such file"),
        (["--no-python", "./plain.txt"], 126, "Permission denied"),
        (["--no-python", "plain.txt"], 127, "write ./plain.txt"),
    ],
)
def test_what_cannot_start_is_not_retried(lab, words, status, message):
    lab.file("plain.txt", "text")
    job = lab.run("--nproc-per-node", 2, "--max-restarts", 3, *words)
    assert (job.status, job.result["attempts"], job.culprit["cause"]) == (status, 1, "spawn")
    assert message in job.stderr
    assert "Traceback" not in job.stderr


def test_the_error_file_of_record_is_read_and_passed_on(lab):
    script = lab.script("""
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            sys.stderr = open(os.devnull, "w")
            raise ValueError("bad batch")
        main()
    """)
    job = lab.run(script, env={"TORCHELASTIC_ERROR_FILE": str(lab / "outer.json")})
    assert (job.culprit["cause"], job.culprit["message"]) == ("exception", "ValueError: bad batch")
    assert 'raise ValueError("bad batch")' in job.stderr
    passed_on = json.loads((lab / "outer.json").read_text())["message"]
    assert (passed_on["message"], passed_on["errorCode"]) == ("ValueError: bad batch", 1)


@pytest.mark.parametrize("content", ["{not json", "[]", '{"message": 3}', '{"message": {"extraInfo": 1}}'])
def test_a_malformed_error_file_is_passed_over(lab, content):
    script = lab.script("Path(os.environ['TORCHELASTIC_ERROR_FILE']).write_text(sys.argv[1]); sys.exit(5)")
    job = lab.run(script, content)
    assert (job.status, job.culprit["cause"]) == (5, "exit")


@pytest.mark.sweep
def test_the_demo_resumes_to_the_same_weights(lab):
    demo = lab.call("python", ROOT / "examples/demo.py")
    assert demo.returncode == 0, demo.stderr
    assert "resumed from step 40" in demo.stdout
    assert "attempt 0 failed: rank 1" in demo.stderr
    assert demo.stdout.count("same weights") == 2
    assert "kept state: resumed from step 50" in demo.stderr or "resumed from step 49; 1 step lost" in demo.stderr


def test_a_full_disk_gets_one_warning_and_still_a_result(lab):
    require_root()
    script = lab.script("""
        for _ in range(3000):
            print("x" * 999)
        mark("printed")
        idle()
    """)
    (lab / "disk").mkdir()
    small_disk = 'mount -t tmpfs -o size=512k tmpfs disk && { "$@"; cp disk/run/result.json .; }'
    job = lab.start(script, run_dir="disk/run", prefix=["unshare", "--mount", "sh", "-c", small_disk, "sh"])
    lab.await_marks("printed")
    psutil.Process(job.pid).children()[0].terminate()
    job.wait()
    assert job.stderr.count("warning") == job.stderr.count("No space left") == 1
    assert len(job.stdout) == 3_000_000
    assert json.loads((lab / "result.json").read_text())["outcome"] == "stopped"
