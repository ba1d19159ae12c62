"""Each way of telling that a role is ready."""

import signal

import pytest

from harness import descendants, role, wait_for

HTTP = """
    import http.server
    class Status(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            mark("waiting")
            ready = (HERE / "go").exists() and self.path == "/status/?x=1"
            if ready:
                mark("is_ready")
            self.send_response(200 if ready else 503)
            self.end_headers()
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Status).serve_forever()
"""
GATE = "mark('waiting'); await_mark('go'); mark('is_ready'); "


@pytest.mark.parametrize(
    ("ready", "code"),
    [
        ({"tcp": "${port.p}"}, GATE + "import socket; s = socket.create_server(('127.0.0.1', int(sys.argv[1])))"),
        ({"http": "http://127.0.0.1:${port.p}/status/?x=1"}, HTTP),
        ({"log": "up (at last"}, GATE + "sys.stderr.write('now up '); sys.stderr.write('(at last)')"),
        ({"log": r"^port \d+$"}, "print('port none'); " + GATE + "print('port 12')"),
        ({"file": "stale"}, GATE + "mark('stale')"),
        ({"command": "test -e is_ready"}, GATE),
        ({"notify": True}, GATE + "import rankwarden; rankwarden.ready()"),
    ],
    ids=["tcp", "http", "log text", "log pattern", "file", "command", "notify"],
)
def test_ranks_start_only_once_the_server_is_ready(lab, ready, code):
    (lab / "stale").touch()
    code += "" if code is HTTP else "\nidle()"
    server = role("server", code, kind="rpc", ready=ready, command="python server.py ${port.p}")
    proxied = {"env": {"http_proxy": "http://127.0.0.1:1"}}
    job = lab.up(server, role("rank", "assert (HERE / 'is_ready').exists()"), options=proxied)
    lab.await_marks("waiting")
    assert lab.rankwarden("status", job.run_dir).stdout.count("starting") == 2
    (lab / "go").touch()
    assert job.wait().status == 0


@pytest.mark.parametrize("kind", ["sink", "rpc"])
@pytest.mark.parametrize(("ending", "status"), [("sys.exit(6)", 6), ("sys.exit(0)", 1)])
def test_a_role_that_dies_before_it_is_ready_is_the_culprit(lab, kind, ending, status):
    server = role("server", f"print('no licence'); {ending}", kind=kind, ready={"tcp": "${port.p}"})
    job = lab.up(server, role("rank", "mark('ran')")).wait()
    assert (job.status, job.culprit["role"], job.culprit["cause"]) == (status, "server", "not_ready")
    assert "| no licence" in job.stderr
    assert not (lab / "ran").exists()


@pytest.mark.parametrize(
    ("ready", "obstacle"),
    [
        ({"tcp": "${port.p}"}, "nothing accepts connections at localhost:"),
        ({"command": "sleep 1000"}, "gave no answer"),
    ],
)
def test_a_role_that_times_out_is_the_culprit(lab, ready, obstacle):
    server = role(
        "server", "", kind="sink", command=["sh", "-c", "echo loading; sleep 1000"], ready=ready | {"timeout": 1}
    )
    job = lab.up(server, role("rank", "")).wait()
    assert (job.status, job.culprit["role"], job.culprit["cause"]) == (1, "server", "not_ready")
    assert obstacle in job.culprit["message"]
    assert "| loading" in job.stderr


def test_a_sink_that_did_not_come_up_gets_another_try_with_the_next_attempt(lab):
    sink = role("sink", "assert ATTEMPT; print('up'); idle()", kind="sink", ready={"log": "^up"})
    job = lab.up(sink, role("rank", ""), max_restarts=1).wait()
    assert (job.status, job.result["attempts"]) == (0, 2)


def test_ready_is_harmless_with_no_supervisor(lab):
    for env in ({}, {"RANKWARDEN_SOCKET": f"{lab.folder.name}-gone"}):
        assert lab.call("python", "-c", "import rankwarden; rankwarden.ready()", env=env).returncode == 0


def test_a_role_that_is_stopped_before_it_starts_was_never_ready(lab):
    server = role("server", "import torch; idle()", kind="rpc", ready={"file": "made_by_another"})
    job = lab.up(server, role("rank", ""), preload=["torch"])
    wait_for(lambda: any("rankwarden-template" in each.cmdline() for each in descendants()), "the template")
    (lab / "made_by_another").touch()
    assert job.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    assert not job.events("process_started", "process_ready")


def test_a_slow_pattern_holds_up_neither_the_timeout_nor_a_later_line(lab):
    def server(line, **ready):
        code = f"print('server listening on ' * 1250); print({line!r}); idle()"
        return role("server", code, kind="sink", ready={"log": r".*server.*listening on .*:\d+"} | ready)

    assert lab.up(server("no port", timeout=2), role("train", "")).wait().culprit["cause"] == "not_ready"
    assert lab.up(server("server is listening on host:80"), role("train", "")).wait().status == 0
