"""Jobs of several roles: the order of starting and stopping, and what a failure of each kind does."""

import json
import os
import signal

import pytest

from harness import ROOT, alive, orderly, role, wait_for

START = ["start sink", "start ps", "start pool", "start rank"]
STOP = ["stop rank", "stop pool", "stop ps", "stop sink"]


def four_kinds(rank_does=""):
    """One role of each kind, deliberately not listed in start order."""
    return [
        orderly("pool", kind="pool"),
        orderly("rank", rank_does),
        orderly("sink", kind="sink"),
        orderly("ps", kind="rpc"),
    ]


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(0)", 0), ("sys.exit(3)", 3)])
def test_the_order_holds_on_success_and_on_failure(lab, ending, status):
    job = lab.up(*four_kinds(ending)).wait()
    assert (job.status, lab.notes) == (status, START + STOP[1:])


def test_the_order_holds_on_a_signal(lab):
    job = lab.up(*four_kinds())
    job.await_event("group_ready")
    assert (job.signal(signal.SIGTERM).wait().status, lab.notes) == (-15, START + STOP)


def test_sinks_outlive_a_restart_of_the_group(lab):
    job = lab.up(*four_kinds("sys.exit(1 - ATTEMPT)"), max_restarts=1).wait()
    assert (job.status, lab.notes) == (0, START + STOP[1:3] + START[1:] + STOP[1:])


def test_a_signal_during_start_up_stops_what_has_started_in_order(lab):
    roles = [orderly("sink", kind="sink"), orderly("ps", kind="rpc", ready={"log": "never"}), orderly("rank")]
    job = lab.up(*roles)
    wait_for(lambda: "start ps" in lab.notes)
    assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    assert lab.notes == ["start sink", "start ps", "stop ps", "stop sink"]


def test_a_signal_during_a_restart_ends_it_in_order(lab):
    slow = orderly(
        "pool", "on_term(lambda: (mark('stopping'), await_mark('go'), note('stop pool'))); mark('armed')", kind="pool"
    )
    roles = [
        orderly("sink", kind="sink"),
        orderly("ps", kind="rpc"),
        slow,
        orderly("rank", "await_mark('armed'); sys.exit(1)"),
    ]
    job = lab.up(*roles, max_restarts=5)
    lab.await_marks("stopping")
    job.signal(signal.SIGTERM).await_event("stop_requested")
    (lab / "go").touch()
    assert (job.wait().result["outcome"], job.result["attempts"], lab.notes) == ("stopped", 1, START + STOP[1:])


def test_after_orders_roles_of_one_kind(lab):
    roles = [orderly("web", kind="sink", after="DB"), orderly("db", kind="sink"), orderly("rank", "sys.exit()")]
    assert lab.up(*roles).wait().status == 0
    assert lab.notes == ["start db", "start web", "start rank", "stop web", "stop db"]


RELAY = """
    import socket, threading
    def send(port, line):
        with socket.create_connection(("127.0.0.1", int(port))) as connection:
            connection.sendall(line.encode())
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    def serve(port, handle):
        server = socket.create_server(("127.0.0.1", int(port)))
        while True:
            with server.accept()[0] as connection:
                if line := connection.makefile().read():
                    handle(line)
"""


def chain(**ps_keys):
    """Ranks write to a server, which writes to a sink, which keeps everything in memory until it stops."""
    sink = "records = []; on_term(lambda: mark('flushed', json.dumps(records))); serve(sys.argv[1], records.append)"
    server = """mark("ps", os.getpid())
    on_term(lambda: [send(sys.argv[2], f"ps {number}") for number in range(50)])
    serve(sys.argv[1], lambda line: send(sys.argv[2], line))"""
    rank = """send(sys.argv[1], f"hello {RANK}")
    on_term(lambda: [send(sys.argv[1], f"rank {RANK} {number}") for number in range(int(sys.argv[2]))])
    mark(f"up{RANK}"); idle()"""
    records = ps_keys.pop("records")
    return [
        role(
            "sink",
            f"{RELAY}\n    {sink}",
            kind="sink",
            command="python sink.py ${port.sink}",
            ready={"tcp": "${port.sink}"},
        ),
        role(
            "ps",
            f"{RELAY}\n    {server}",
            kind="rpc",
            command="python ps.py ${port.ps} ${port.sink}",
            ready={"tcp": "127.0.0.1:${port.ps}"},
            **ps_keys,
        ),
        role("rank", f"{RELAY}\n    {rank}", count=2, command=f"python rank.py ${{port.ps}} {records}"),
    ]


def test_each_stage_writes_to_the_next_while_stopping_and_no_record_is_lost(lab):
    job = lab.up(*chain(records=50))
    lab.await_marks("up0", "up1")
    job.signal(signal.SIGTERM).wait()
    records = json.loads((lab / "flushed").read_text())
    assert sorted(records[2:102]) == sorted(f"rank {rank} {number}" for rank in (0, 1) for number in range(50))
    assert records[102:] == [f"ps {number}" for number in range(50)]
    steps = [(entry["event"][8:], entry["role"]) for entry in job.events("process_signalled", "process_exited")]
    assert steps == [
        (step, name)
        for name, count in (("rank", 2), ("ps", 1), ("sink", 1))
        for step in ("signalled", "exited")
        for _ in range(count)
    ]


def test_a_frozen_server_times_out_and_the_sink_still_flushes(lab):
    roles = chain(records=0, grace="300ms", stop_signal="USR1")
    # SIGCONT follows every stop signal, so it takes more than SIGSTOP to keep a process from stopping.
    roles[1] = role(
        "ps",
        "\n    signal.signal(signal.SIGUSR1, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))" + roles[1][1],
        **roles[1][2],
    )
    job = lab.up(*roles)
    os.kill(int(lab.await_marks("ps", "up0", "up1")[0]), signal.SIGSTOP)
    job.signal(signal.SIGTERM).wait()
    assert [each["role"] for each in job.result["cut_short"]] == ["ps"]
    assert sorted(json.loads((lab / "flushed").read_text())) == ["hello 0", "hello 1"]


def test_trainers_wait_for_a_late_server_which_is_blamed_when_it_dies_and_stopped_at_the_end(lab):
    server = """
        import socket
        mark(f"server{ATTEMPT}", os.getpid())
        await_mark("listen")
        server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
        connections = []
        while True:
            connections.append(server.accept())
    """
    trainer = """
        import socket
        connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        mark(f"connected{ATTEMPT}{RANK}")
        if ATTEMPT == 0 and not connection.recv(1):
            raise ConnectionError("the server has gone")
    """
    job = lab.up(
        role("trainer", trainer, count=2, command="python trainer.py ${port.ps}"),
        role("server", server, kind="rpc", command="python server.py ${port.ps}", ready={"tcp": "${port.ps}"}),
        max_restarts=1,
    )
    (pid,) = lab.await_marks("server0")
    assert job.await_event("process_started")["role"] == "server"
    assert len(job.events("process_started")) == 1
    (lab / "listen").touch()
    lab.await_marks("connected00", "connected01")
    os.kill(int(pid), signal.SIGKILL)
    result = job.wait().result
    assert (result["outcome"], result["attempts"]) == ("completed", 2)
    assert (result["history"][0]["culprit"]["role"], result["history"][0]["culprit"]["pid"]) == ("server", int(pid))
    assert job.events("process_exited")[-1]["status"] == 128 + signal.SIGTERM


def test_a_sink_that_dies_comes_back_on_its_port_without_disturbing_the_ranks(lab):
    sink = role("sink", "note(f'{os.getpid()} {sys.argv[1]}'); idle()", kind="sink", command="python sink.py ${port.a}")
    job = lab.up(sink, role("rank", "await_mark('go')"))
    pid, port = wait_for(lambda: lab.notes)[0].split()
    os.kill(int(pid), signal.SIGKILL)
    assert wait_for(lambda: lab.notes[1:])[0].split()[1] == port
    (lab / "go").touch()
    assert (job.wait().status, job.result["attempts"]) == (0, 1)


def test_a_sink_that_keeps_dying_is_given_up_with_a_warning(lab):
    job = lab.up(
        role("sink", "note('life'); sys.exit(1)", kind="sink"), role("rank", "await_mark('go')"), max_backoff=0
    )
    job.await_event("process_given_up")
    (lab / "go").touch()
    assert (job.wait().status, len(lab.notes)) == (0, 6)
    assert "the job goes on without it" in job.stderr


@pytest.mark.parametrize("kind", ["sink", "pool"])
@pytest.mark.parametrize(
    ("policy", "status", "attempts"),
    [("restart-group", 0, 2), ("stop-job", 5, 1), ("ignore", 0, 1), ("restart-self", 0, 1)],
)
def test_failure_policies(lab, kind, policy, status, attempts):
    helper = """
        if (HERE / "failed").exists():
            mark("go")
            idle()
        await_mark("rank")
        mark("failed")
        sys.exit(5)
    """
    job = lab.up(
        role("helper", helper, kind=kind, on_failure=policy),
        role("rank", "mark('rank'); await_mark('go')"),
        max_restarts=3,
    )
    if policy == "ignore":
        job.await_event("process_given_up")
        (lab / "go").touch()
    assert (job.wait().status, job.result["attempts"]) == (status, attempts)


def test_exit_0_of_a_ready_helper_is_no_failure(lab):
    job = lab.up(role("once", "print('done')", kind="pool", ready={"log": "done"}), role("rank", "await_mark('go')"))
    job.await_event("process_exited")
    (lab / "go").touch()
    assert job.wait().status == 0


def test_a_sinks_whole_tree_is_signalled_and_its_daemon_survives_restarts(lab):
    sink = """
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                on_term(lambda: note("daemon stopped"))
                mark("daemon", os.getpid())
                os.environ.clear()
                idle()
            os._exit(0)
        on_term(lambda: await_mark("notes"))
        await_mark("daemon")
        print("up")
        idle()
    """
    rank = "os.kill(int((HERE / 'daemon').read_text()), 0); sys.exit(ATTEMPT < 2)"
    job = lab.up(role("sink", sink, kind="sink", ready={"log": "up"}), role("rank", rank), max_restarts=2).wait()
    assert (job.status, lab.notes, job.result["cut_short"]) == (0, ["daemon stopped"], [])


def test_a_shielded_sink_sits_out_a_sigterm_to_everyone(lab):
    sink = """
        on_term(lambda: note("sink got TERM"))
        signal.signal(signal.SIGINT, lambda *_: (note("sink got INT"), os._exit(0)))
        print("listening")
        idle()
    """
    rank = role("rank", "on_term(lambda: await_mark('go')); mark('up'); idle()")
    job = lab.up(role("sink", sink, kind="sink", shield=True, stop_signal="int", ready={"log": "listening"}), rank)
    lab.await_marks("up")
    job.signal_every_process(signal.SIGTERM)
    job.await_event("stop_requested")
    assert alive(job.await_event("process_started")["pid"])
    (lab / "go").touch()
    assert (job.wait().result["outcome"], lab.notes) == ("stopped", ["sink got INT"])


def test_under_slurm_a_sink_without_a_shield_draws_a_warning(lab):
    job = lab.up(orderly("sink", kind="sink"), role("rank", ""), options={"env": {"SLURM_JOB_ID": "1"}}).wait()
    assert "set shield = true" in job.stderr


def test_after_a_second_ctrl_c_the_sink_still_flushes(lab):
    stubborn = role("rank", "signal.signal(signal.SIGINT, lambda *_: mark('asked')); mark('up'); idle()")
    job = lab.up(orderly("sink", kind="sink"), stubborn, grace="1h")
    lab.await_marks("up")
    job.signal(signal.SIGINT)
    lab.await_marks("asked")
    assert job.signal(signal.SIGINT).wait().status == -signal.SIGINT
    assert lab.notes == ["start sink", "stop sink"]


def test_variables_and_placeholders_of_each_kind(lab):
    report = """
        name = f"{os.environ['RANKWARDEN_ROLE']}{os.environ['RANKWARDEN_INDEX']}"
        mark(name, json.dumps({"argv": sys.argv[1:], "cwd": os.getcwd(), **os.environ}))
        await_mark("a0", "a1", "b0", "ps0", "sink0", *(f"pool{index}" for index in range(6)))
    """
    arguments = " ${rank} ${ATTEMPT} ${env.SPACED} $$HOME $${x} ${port.p} ${run_dir}"
    (lab / "sub").mkdir()

    def reporter(name, **keys):
        return role(name, report, command=f"python {lab / name}.py{arguments}", **keys)

    job = lab.up(
        reporter("a", count=2),
        reporter("pool", kind="pool", per_rank=2),
        reporter("b", env={"OMP_NUM_THREADS": 4, "MINE": "r${rank}"}, cwd="sub"),
        reporter("ps", kind="rpc"),
        reporter("sink", kind="sink"),
        framework="torch-rpc",
        options={"env": {"SPACED": "a b ${rank}", "RANK": "77"}, "cwd": "/"},
    ).wait()
    assert job.status == 0

    def seen(name):
        return json.loads((lab / name).read_text())

    assert [(seen(name)["RANK"], seen(name)["WORLD_SIZE"]) for name in ("ps0", "a0", "a1", "b0")] == [
        (rank, "4") for rank in "0123"
    ]
    assert [seen(f"pool{index}")["RANKWARDEN_OWNER_RANK"] for index in range(6)] == list("112233")
    assert not {"RANK", "MASTER_PORT"} & (seen("sink0").keys() | seen("pool0").keys())
    port = seen("sink0")["argv"][5]
    assert (
        seen("b0")["argv"]
        == seen("pool5")["argv"]
        == ["3", "0", "a b ${rank}", "$HOME", "${x}", port, str(job.run_dir)]
    )
    assert (seen("b0")["OMP_NUM_THREADS"], seen("b0")["MINE"], seen("a0")["OMP_NUM_THREADS"]) == ("4", "r3", "1")
    assert (seen("a0")["cwd"], seen("b0")["cwd"]) == (str(lab.folder), str(lab / "sub"))


def test_options_override_the_file(lab):
    rank = role("rank", "print(os.environ['WORLD_SIZE'], os.environ['TORCHELASTIC_MAX_RESTARTS'])", count=3)
    job = lab.up(rank, max_restarts=7, flags=["--nproc-per-node=1", "--max-restarts=2"]).wait()
    assert job.stdout == "[rank:0] 1 2\n"


@pytest.mark.parametrize(
    ("ending", "outcome", "code"),
    [("", "completed", 0), ("sys.exit(4)", "failed", 4), ("os.kill(os.getppid(), 15); idle()", "stopped", 143)],
)
def test_on_finish_runs_last_and_is_told_the_outcome(lab, ending, outcome, code):
    lab.script(
        """
        result = json.loads(Path(os.environ["RANKWARDEN_RESULT"]).read_text())
        told = [os.environ[f"RANKWARDEN_{name}"] for name in ("OUTCOME", "EXIT_CODE")]
        note(" ".join([sys.argv[1], *told, result["outcome"]]))
        sys.exit(9)
    """,
        "hook.py",
    )
    job = lab.up(orderly("sink", kind="sink"), role("rank", ending), on_finish="python hook.py ${outcome}").wait()
    assert lab.notes[1:] == ["stop sink", f"{outcome} {outcome} {code} {outcome}"]
    assert job.result["exit_code"] == code
    assert "on_finish did not succeed: it ended with status 9" in job.stderr


@pytest.mark.parametrize(
    ("command", "problem"),
    [("sh -c 'setsid sleep 1000 & wait'", "killed after 0.3 s"), ("no-such-program", "No such file")],
)
def test_on_finish_cannot_hold_up_or_fail_a_job(lab, command, problem):
    job = lab.up(role("rank", ""), on_finish={"command": command, "timeout": "300ms"}).wait()
    assert job.status == 0
    assert problem in job.stderr


def test_the_rpc_config_trains_and_its_collector_has_the_last_record(lab):
    job = lab.run(ROOT / "configs/torch-rpc.toml", command="up")
    records = (job.run_dir / "records.txt").read_text().splitlines()
    assert (job.status, job.result["attempts"], len(records)) == (0, 1, 202)
    assert records[-1].startswith("ps final weights [0.5, -1.0, 2.0, 0.")


def test_the_ddp_config_trains(lab):
    job = lab.run(ROOT / "configs/ddp.toml", command="up")
    assert job.status == 0
    assert "saved step 120" in job.stdout
    assert "the job is completed, with exit code 0" in job.stdout


def test_a_missing_script_is_not_retried(lab):
    job = lab.up(role("rank", "", command="python -u missing.py"), max_restarts=3).wait()
    assert (job.status, job.result["attempts"]) == (127, 1)


def test_a_job_in_which_every_rank_failed_has_not_completed(lab):
    assert lab.up(role("rank", "sys.exit(3)", count=2, on_failure="ignore")).wait().status == 3


@pytest.mark.parametrize("kind", ["rank", "sink"])
def test_an_exception_whose_exit_code_is_fatal_is_not_retried_by_restart_self(lab, kind):
    failing = role("failing", "note('life'); raise KeyError", kind=kind, on_failure="restart-self")
    job = lab.up(failing, role("trainer", "await_mark('go')", kind="rank"), fatal_exit_codes=[1])
    wait_for(lambda: job.events("process_restarting", "process_given_up", "job_finished"))
    (lab / "go").touch()
    assert (job.wait().status, lab.notes) == (int(kind == "rank"), ["life"])
