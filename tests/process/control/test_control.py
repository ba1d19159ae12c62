"""Talking to a job from another terminal."""

import json
import os
import pwd
import signal
import socket
import subprocess

import pytest

from harness import RANKWARDEN, alive, descendants, orderly, require_root, role, wait_for
from rankwarden.system.peers import short_address


def status(lab, *job):
    return json.loads(lab.rankwarden("status", "--json", *job).stdout)


def detached(lab, *words, command="run"):
    started = lab.rankwarden(command, "--detach", *words)
    assert started.returncode == 0, started.stderr
    return started.stdout.strip()


def test_a_detached_job_is_ready_listed_shown_and_stopped(lab):
    ranks = orderly("rank", "subprocess.Popen(['sleep', '1000']); mark(f'up{RANK}')", count=2)
    job_id = detached(lab, lab.job_file(orderly("sink", kind="sink"), ranks, name="[red]mine"), command="up")
    assert lab.notes == ["start sink", "start rank", "start rank"]
    lab.await_marks("up0", "up1")
    assert [job_id, "[red]mine", "running"] == lab.rankwarden("ls").stdout.splitlines()[1].split()[:3]

    seen = status(lab)
    assert [(each["role"], each["rank"], each["state"]) for each in seen["processes"]] == [
        ("sink", 0, "running"),
        ("rank", 0, "running"),
        ("rank", 1, "running"),
    ]
    assert all(each["memory_bytes"] > 2**20 and each["cpu_percent"] >= 0 for each in seen["processes"])
    assert [child["command"] for child in seen["processes"][1]["children"]] == ["sleep 1000"]
    assert lab.rankwarden("status", "[red]mine").stdout.count("sleep 1000") == 2

    assert lab.rankwarden("stop").returncode == 0
    assert not descendants()
    assert lab.notes[3:] == ["stop rank", "stop rank", "stop sink"]
    assert (status(lab)["state"], status(lab, job_id)["exit_code"]) == ("stopped", 143)
    assert lab.rankwarden("stop", job_id).returncode == 0
    assert "no job is running" in lab.rankwarden("stop").stderr


def test_detach_reports_a_job_that_fails_before_it_is_ready(lab):
    job_file = lab.job_file(role("rank", "print('why'); sys.exit(9)", ready={"log": "never"}))
    started = lab.rankwarden("up", "--detach", job_file)
    assert (started.returncode, started.stdout) == (9, "")
    assert "| why" in started.stderr


def test_interrupting_detach_stops_the_job(lab):
    job = lab.up(orderly("rank", ready={"log": "never"}), flags=["--detach"])
    wait_for(lambda: lab.notes)
    assert (job.signal(signal.SIGTERM).wait().status, lab.notes[-1]) == (143, "stop rank")


def test_stop_makes_the_job_exit_143(lab):
    job = lab.up(orderly("rank"))
    job.await_event("group_ready")
    assert lab.rankwarden("stop", job.run_dir).returncode == 0
    assert not alive(job.pid)
    assert (job.wait().status, job.result["outcome"]) == (143, "stopped")


def test_restart_keeps_the_sinks_and_uses_no_restart(lab):
    job = lab.up(orderly("sink", kind="sink"), orderly("rank", "ATTEMPT and sys.exit()"))
    job.await_event("group_ready")
    assert lab.rankwarden("restart").returncode == 0
    assert (job.wait().status, job.result["attempts"], job.result["history"]) == (0, 2, [])
    assert lab.notes == ["start sink", "start rank", "stop rank", "start rank", "stop sink"]


def test_signal(lab):
    job = lab.start(lab.script("signal.signal(signal.SIGUSR1, lambda *_: mark('saved')); mark('up'); idle()"))
    lab.await_marks("up")
    job.await_event("job_started")
    assert lab.rankwarden("signal", "job", "usr1").returncode == 0
    lab.await_marks("saved")
    assert "no rank catches" in lab.rankwarden("signal", "job", "USR2").stderr
    assert lab.rankwarden("signal", "job", "nonsense").returncode == 2
    assert lab.rankwarden("signal", "job", "SIGHUP").returncode == 0
    assert job.wait().status == -signal.SIGHUP


def test_commands_that_change_a_job_refuse_to_guess(lab):
    ids = [detached(lab, "--no-python", "sleep", 1000) for _ in range(2)]
    for words in (["stop"], ["stop", "sleep"], ["restart"], ["signal", "sleep", "TERM"]):
        refused = lab.rankwarden(*words)
        assert refused.returncode == 1
        assert all(job_id in refused.stderr for job_id in ids)
    assert status(lab)["id"] == ids[1]
    assert "no job has the name" in lab.rankwarden("stop", "other").stderr
    assert [lab.rankwarden("stop", word).returncode for word in (ids[1], "sleep")] == [0, 0]


def test_a_long_run_folder_path_works(lab):
    folder = lab / ("x" * 200) / ("y z" * 60)
    detached(lab, "--run-dir", folder, "--no-python", "sleep", 1000)
    assert status(lab, folder)["live"]
    assert lab.rankwarden("stop", folder).returncode == 0


def connect(job):
    connection = socket.socket(socket.AF_UNIX)
    with short_address(job.run_dir / ".control.sock") as address:
        connection.connect(address)
    return connection


def test_silent_and_garbled_clients_do_not_stall_the_job(lab):
    job = lab.up(orderly("rank"))
    job.await_event("group_ready")
    silent = [connect(job) for _ in range(50)]
    silent[0].sendall(b'{"command": "sto')
    for garbage in (b"\xff\n", b"[]\n", b'{"command": []}\n', b'{"command": "signal", "signal": "x"}\n', b"[" * 9000):
        with connect(job) as connection:
            connection.sendall(garbage)
            assert "error" in json.loads(connection.makefile().readline())
    with connect(job) as hasty:
        hasty.sendall(b'{"command": "status"}\n')
    assert status(lab)["state"] == "running"
    assert lab.rankwarden("stop").returncode == 0
    for connection in silent:
        connection.close()


def as_nobody(function):
    """Call it in a child with no privilege at all, and return what it returns or raises, as text."""
    nobody = pwd.getpwnam("nobody")
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setgroups([])
            os.setgid(nobody.pw_gid)
            os.setuid(nobody.pw_uid)
            os.write(theirs, str(function()).encode())
        except Exception as error:
            os.write(theirs, repr(error).encode())
        finally:
            os._exit(0)
    os.close(theirs)
    os.waitpid(child, 0)
    with open(ours) as answer:
        return answer.read()


def test_another_user_can_neither_read_nor_control_a_job(lab):
    from rankwarden.runs.known_jobs import find

    require_root()
    (lab / "open").mkdir(mode=0o755)
    job = lab.up(orderly("rank"), options={"run_dir": lab / "open", "umask": 0})
    wait_for(job.log(0, role="rank").exists)
    for path in (job.run_dir / "events.jsonl", job.log(0, role="rank")):
        assert "PermissionError" in as_nobody(path.read_text)
    assert "belongs to another user" in as_nobody(lambda: find(str(job.run_dir)))

    def ask_to_stop():
        with connect(job) as connection:
            return connection.makefile().readline()

    assert "PermissionError" in as_nobody(ask_to_stop)
    (job.run_dir / ".control.sock").chmod(0o666)
    assert "belongs to another user" in as_nobody(ask_to_stop)
    assert status(lab)["state"] == "running"
    job.signal(signal.SIGTERM).wait()
    assert "PermissionError" in as_nobody((job.run_dir / "result.json").read_text)


def test_a_crashed_job_is_read_from_a_torn_journal(lab):
    job = lab.up(orderly("rank"))
    job.await_event("group_ready")
    wait_for(job.log(0, role="rank").exists)
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (job.supervisor_pid, job.pid):
            os.kill(pid, signum)
    wait_for(lambda: not descendants())
    with open(job.run_dir / "events.jsonl", "a") as journal:
        journal.write('{"event": "process_exi')
    assert (status(lab)["state"], status(lab)["processes"][0]["state"]) == ("crashed", "gone")
    assert "crashed" in lab.rankwarden("ls").stdout
    assert lab.rankwarden("logs").stdout == "listening\n"


def test_a_run_that_was_moved_aside_is_still_found_by_its_id(lab):
    first = lab.run("--no-python", "echo", "first").await_event("job_started")["id"]
    lab.run("--no-python", "echo", "second", run_dir=lab / "run0")
    assert [lab.rankwarden("logs", *job).stdout for job in ([first], [])] == ["first\n", "second\n"]


def test_logs_by_role_rank_and_attempt(lab):
    rank = "print(f'r{RANK} a{ATTEMPT}'); mark(f'{ATTEMPT}{RANK}'); await_mark('00', '01'); sys.exit(1 - ATTEMPT)"
    lab.up(orderly("sink", kind="sink"), role("rank", rank, count=2), max_restarts=1).wait()
    assert len(lab.rankwarden("logs").stdout.splitlines()) == 5
    assert lab.rankwarden("logs", "--role", "SINK").stdout == "listening\n"
    assert lab.rankwarden("logs", "--rank", 1).stdout == "r1 a0\nr1 a1\n"
    assert lab.rankwarden("logs", "--attempt", 1).stdout == "[rank:0] r0 a1\n[rank:1] r1 a1\n"
    assert "its roles are: sink, rank" in lab.rankwarden("logs", "--role", "x").stderr
    assert lab.rankwarden("logs", "--rank", 5).returncode == 1
    assert "attempts count from 0, and its latest is 1" in lab.rankwarden("logs", "--attempt", 2).stderr


def test_following_logs_across_rotations_and_restarts_ends_with_the_job(lab):
    script = lab.script("""
        print(f"attempt {ATTEMPT}")
        await_mark("go")
        for number in range(1000):
            print(f"line {number}")
        sys.exit(1 - ATTEMPT)
    """)
    job = lab.start("--max-restarts=1", "--log-max-size=1K", "--log-backups=50", script)
    job.await_event("job_started")
    with subprocess.Popen([RANKWARDEN, "logs", "-f"], env=lab.env, stdout=subprocess.PIPE, text=True) as follower:
        first = follower.stdout.readline()
        (lab / "go").touch()
        assert first + follower.stdout.read() == job.wait().stdout


def test_watch_follows_the_job_to_its_end(lab):
    job = lab.start(lab.script("await_mark('go')"))
    job.await_event("group_ready")
    terminal = lab.terminal()
    watcher = lab.start("--watch", command="status", run_dir=None, terminal=terminal)
    terminal.await_text("running")
    (lab / "go").touch()
    terminal.await_text("completed")
    assert (watcher.wait().status, job.wait().status) == (0, 0)


@pytest.mark.parametrize(
    ("typed", "offered"), [("st", "status"), ("logs fi", "finished"), ("run --nproc", "--nproc-per-node")]
)
def test_completion_in_bash(lab, typed, offered):
    lab.run("--name=finished", "--no-python", "true")
    session = f"""
        eval "$(_RANKWARDEN_COMPLETE=bash_source rankwarden)"
        COMP_WORDS=(rankwarden {typed}) COMP_CWORD={len(typed.split())}
        _rankwarden_completion rankwarden
        echo "${{COMPREPLY[@]}}"
    """
    assert offered in lab.call("bash", "-c", session).stdout.split()


def test_stop_returns_for_a_job_that_was_suspended_with_ctrl_z(lab):
    job = lab.up(orderly("rank"))
    job.await_event("group_ready")
    job.signal(signal.SIGSTOP)
    assert (lab.rankwarden("stop").returncode, job.wait().status) == (0, 143)


def test_a_job_whose_folder_was_deleted_is_still_listed_and_stopped_by_name(lab):
    job = lab.up(orderly("rank"), name="mine")
    job.await_event("group_ready")
    job.run_dir.rename(lab / "gone")
    assert lab.rankwarden("ls").stdout.splitlines()[1].split()[1:3] == ["mine", "running"]
    assert lab.rankwarden("ls", env={"XDG_STATE_HOME": str(lab / "other")}).stdout.splitlines()[1:] == []
    assert (lab.rankwarden("stop", "mine").returncode, job.wait().status) == (0, 143)


@pytest.mark.parametrize("lines_kept", [0, 2])
def test_a_job_whose_journal_was_cut_short_is_listed_with_its_true_outcome(lab, lines_kept):
    journal = lab.run("--name=my job", "--no-python", "true").run_dir / "events.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:lines_kept]))
    assert (status(lab, "my job")["state"], status(lab)["attempts"]) == ("completed", 1)
