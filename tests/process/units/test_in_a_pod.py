"""What a supervisor does with a pod's variables. `tests/system/test_kubernetes.py` has the real cluster."""

import contextlib
import signal
import socket
import urllib.request

from harness import orderly, role
from rankwarden.system.ports import Port

STUBBORN = "signal.signal(signal.SIGTERM, signal.SIG_IGN); mark('up'); idle()"


def pod(lab, message=""):
    return {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "RANKWARDEN_TERMINATION_LOG": lab.file("message", message)}


def get(port, path, host="127.0.0.1"):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{host}:{port}{path}") as reply:
        return reply.read().decode()


def test_the_culprit_survives_the_cut_to_4096_bytes_and_the_jobs_own_message_stays(lab):
    lab.run("--nproc-per-node=2", lab.script("RANK or idle(); raise ValueError('é' * 9000)"), env=pod(lab, "mine\n"))
    message = (lab / "message").read_bytes()
    assert len(message) <= 4096 and message.startswith(b"mine\n")
    assert "culprit: rank 1" in message.decode()


def test_a_job_that_completes_leaves_the_message_alone(lab):
    assert lab.run(lab.script(""), env=pod(lab, '{"loss": 1}')).status == 0
    assert (lab / "message").read_text() == '{"loss": 1}'


def test_a_killed_supervisor_is_in_the_message(lab):
    job = lab.start(lab.script("import psutil; psutil.Process().parent().kill(); idle()"), env=pod(lab)).wait()
    assert job.status == 137 and "supervisor was killed" in (lab / "message").read_text()


def test_the_pods_grace_is_assumed_unless_the_user_has_said_more(lab):
    def stop(*flags):
        job = lab.start(*flags, lab.script("idle()"), env=pod(lab))
        job.await_event("group_ready")
        job.signal(signal.SIGTERM).wait()
        return round(job.events("stage_stopping")[0]["grace"]), job.stderr

    grace, said = stop()
    assert grace <= 28 and "taken to be 30 s" in said
    grace, said = stop("--grace=300")
    assert grace == 300 and "--stop-deadline" in said
    grace, said = stop("--grace=300", "--stop-deadline=100")
    assert 60 < grace <= 98 and "--stop-deadline" not in said


def test_a_deadline_is_shared_with_later_stages_and_on_finish(lab):
    sink = orderly("sink", kind="sink")
    hook = ["sh", "-c", "echo finishing >>notes; exec sleep 1000"]
    job = lab.up(sink, role("trainer", STUBBORN), grace="1h", stop_deadline="5s", on_finish=hook)
    lab.await_marks("up")
    assert lab.rankwarden("stop", job.run_dir).returncode == 0
    assert [each["role"] for each in job.wait().result["cut_short"]] == ["trainer"]
    assert lab.notes == ["start sink", "stop sink", "finishing"]


def test_healthz_answers_through_a_restart_on_both_ports_and_past_idle_connections(lab):
    (port := Port()).release()
    script = lab.script("on_term(lambda: await_mark('go')); mark(f'up{ATTEMPT}'); idle()")
    job = lab.start("--metrics-port=0", script, env={"TORCHELASTIC_HEALTH_CHECK_PORT": str(port.number)})
    lab.await_marks("up0")
    metrics_port = job.await_event("metrics_served")["port"]
    lab.rankwarden("restart", job.run_dir, check=True)
    job.await_event("process_signalled")
    with contextlib.ExitStack() as idle:
        for _ in range(40):
            idle.enter_context(socket.create_connection(("127.0.0.1", port.number)))
        assert get(port.number, "/healthz", "127.0.0.2") == get(metrics_port, "/healthz") == "ok\n"
    assert "rankwarden_" in get(metrics_port, "/metrics") and "rankwarden_" not in get(port.number, "/metrics")

    for given, warning in ((port.number, "cannot listen"), ("http", "whole number")):
        other = lab.run(lab.script("", "other.py"), env={"TORCHELASTIC_HEALTH_CHECK_PORT": str(given)})
        assert other.status == 0 and warning in other.stderr
    (lab / "go").touch()
    job.signal(signal.SIGTERM).wait()


def test_a_job_of_one_amid_other_pods_draws_a_warning(lab):
    env = {"LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "localhost"}
    assert "--nnodes auto" in lab.run(lab.script(""), env=env).stderr
    assert "warning" not in lab.run("--standalone", lab.script(""), env=env).stderr
    assert "so the job has one" in lab.run("--nnodes=auto", lab.script("")).stderr
