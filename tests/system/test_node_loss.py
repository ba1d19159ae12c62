"""Nodes that die, freeze, or are cut off."""

import os
import signal
import time

import pytest

from harness import alive, wait_for
from nodes import Nodes, crash, etcd_server, finish_alike, freeze, send
from rankwarden.system.ports import Port

QUICK = "--node-timeout=5"
#: Each rank holds a lock on its attempt for as long as it lives, and notes any older attempt that still lives.
LIVES = """
    import fcntl
    signal.signal(signal.SIGTERM, signal.SIG_IGN if os.environ.get("STUBBORN") else signal.SIG_DFL)
    own = open(HERE / f"attempt{ATTEMPT}", "a")
    fcntl.flock(own, fcntl.LOCK_SH)
    for earlier in range(ATTEMPT):
        try:
            if RANK == 0:
                fcntl.flock(open(HERE / f"attempt{earlier}", "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            mark("overlap")
    mark(f"up{ATTEMPT}.{RANK}", f"{os.getpid()} {os.environ['WORLD_SIZE']}")
    await_mark("done")
"""


def ranks(lab, attempt, count):
    """Their pids, once all have started in a world of that size."""
    found = [text.split() for text in lab.await_marks(*(f"up{attempt}.{rank}" for rank in range(count)))]
    assert {size for _, size in found} == {str(count)}
    return [int(pid) for pid, _ in found]


def test_losing_the_first_node_ends_a_tcp_store_job_in_order_and_not_an_etcd_one(lab, nodes):
    script = lab.script("""
        on_term(lambda: (time.sleep(1), mark(f"saved{ATTEMPT}.{RANK}")))
        mark(f"up{ATTEMPT}.{RANK}", f"0 {os.environ['WORLD_SIZE']}")
        await_mark("done")
    """)
    first, *rest = nodes.start_in_turn(3, QUICK, "--max-restarts=1", script, nnodes="2:3")
    ranks(lab, 0, 3)
    crash(first)
    lab.await_marks("saved0.1", "saved0.2")
    if nodes.backend == "etcd":
        ranks(lab, 1, 2)
        (lab / "done").touch()
        result = finish_alike(rest)
        assert result["outcome"] == "completed"
        assert [result["history"][0]["culprit"][key] for key in ("cause", "node")] == ["node_lost", 0]
    for job in rest if nodes.backend == "c10d" else ():
        assert (job.wait().status, job.culprit["cause"]) == (1, "node_lost")
        assert "the node that served it has gone" in job.stderr


def test_a_spare_takes_a_lost_nodes_place_and_the_others_keep_their_ranks(lab, nodes):
    script = lab.script("mark(f'up{ATTEMPT}.{RANK}', os.environ['NAME']); await_mark('done')")
    jobs = {
        node: nodes.start(node, QUICK, "--max-restarts=1", script, nnodes=3, env={"NAME": f"node{node}"})
        for node in (2, 0, 1)
    }
    assert lab.await_marks("up0.0", "up0.1", "up0.2") == ["node0", "node1", "node2"]
    jobs[3] = nodes.start(3, QUICK, "--max-restarts=1", script, nnodes=3, env={"NAME": "spare"})
    jobs[3].await_event("nodes_agreed")
    crash(jobs.pop(1))
    assert lab.await_marks("up1.0", "up1.1", "up1.2") == ["node0", "spare", "node2"]
    (lab / "done").touch()
    assert finish_alike(list(jobs.values()))["outcome"] == "completed"


def test_survivors_of_a_frozen_node_train_again_and_it_kills_its_ranks_as_it_thaws(lab, nodes):
    script = lab.torch_script("""
        on_term(lambda: ATTEMPT or dist.barrier())
        join()
        mark(f"up{ATTEMPT}.{RANK}", f"{os.getpid()} {os.environ['WORLD_SIZE']}")
        while not (HERE / "done").exists():
            step()
        os._exit(0)
    """)
    jobs = nodes.start_in_turn(3, QUICK, "--grace=10min", "--max-restarts=1", script, nnodes="2:3")
    old = ranks(lab, 0, 3)
    frozen = freeze(jobs[2])
    ranks(lab, 1, 2)
    send(frozen, signal.SIGCONT)
    wait_for(lambda: not alive(old[2]))
    ranks(lab, 2, 3)
    assert jobs[0].await_event("attempt_failed")["verdict"]["culprit"]["cause"] == "node_lost"
    assert lab.rankwarden("stop", jobs[1].run_dir).returncode == 0
    assert {job.wait().status for job in jobs} == {143}


def test_the_guardian_kills_the_ranks_of_a_frozen_supervisor_before_the_rest_go_on(lab, nodes):
    jobs = nodes.start_in_turn(3, QUICK, "--max-restarts=1", lab.script(LIVES), nnodes="2:3")
    ranks(lab, 0, 3)
    os.kill(jobs[2].supervisor_pid, signal.SIGSTOP)
    ranks(lab, 1, 2)
    os.kill(jobs[2].supervisor_pid, signal.SIGCONT)
    ranks(lab, 2, 3)
    (lab / "done").touch()
    assert {job.wait().status for job in jobs} == {0}
    assert not list(lab.folder.glob("overlap*"))


def test_a_job_that_is_suspended_as_a_whole_goes_on(lab):
    port = Port()
    jobs = Nodes(lab, "c10d", port.number).start_all(2, "--node-timeout=3", "--max-restarts=1", lab.script(LIVES))
    ranks(lab, 0, 2)
    frozen = [process for job in jobs for process in freeze(job)]
    # This fixed wait is the fault under test: the length of the suspension.
    time.sleep(5)
    send(frozen, signal.SIGCONT)
    assert lab.rankwarden("status", jobs[1].run_dir).returncode == 0
    (lab / "done").touch()
    assert [finish_alike(jobs)[key] for key in ("outcome", "attempts")] == ["completed", 1]


@pytest.mark.parametrize("heals", [True, False])
def test_a_node_that_is_cut_off_kills_its_ranks_before_another_group_starts(lab, network, meet, heals):
    nodes = meet("10.78.0.1", prefix=network.inside(0))
    script = lab.script(LIVES)
    jobs = [
        nodes.start(
            node,
            QUICK,
            f"--grace={600 if node == 2 else 0}",
            "--max-restarts=1",
            script,
            nnodes="2:3",
            prefix=network.inside(node),
            env={"STUBBORN": "1"},
        )
        for node in range(3)
    ]
    ranks(lab, 0, 3)
    network.plug(2, False)
    ranks(lab, 1, 2)
    assert not list(lab.folder.glob("overlap*"))
    assert "cut off" in jobs[2].stderr
    if heals:
        network.plug(2, True)
        ranks(lab, 2, 3)
    else:
        assert (jobs[2].wait().status, jobs.pop().culprit["cause"]) == (1, "node_lost")
    (lab / "done").touch()
    assert {job.wait().status for job in jobs} == {0}


def test_etcd_with_tls_takes_only_nodes_with_a_certificate(lab):
    made = lab.call(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key.pem", "-out", "cert.pem"),
        *("-subj", "/O=test", "-addext", "subjectAltName=IP:127.0.0.1"),
    )
    assert made.returncode == 0
    cert, key = lab / "cert.pem", lab / "key.pem"
    flags = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
    with etcd_server(lab.folder, scheme="https", flags=flags) as port:
        nodes, script = Nodes(lab, "etcd", port), lab.script("")
        refused = nodes.start(0, script, nnodes=2, conf=["protocol=https"]).wait()
        assert refused.status == 1 and "TLS failed" in refused.stderr
        jobs = nodes.start_all(2, script, conf=["ca_cert=cert.pem", "ssl_cert=cert.pem", "ssl_cert_key=key.pem"])
        assert finish_alike(jobs)["outcome"] == "completed"


def test_a_short_outage_costs_nothing(lab, network, meet):
    """TCP retransmits after 6.2 s and then not until 12.6 s, when the node would have given up."""
    nodes, script = meet("10.78.0.1", prefix=network.inside(0)), lab.script(LIVES)
    jobs = [nodes.start(node, script, nnodes=2, prefix=network.inside(node)) for node in range(2)]
    ranks(lab, 0, 2)
    # Fixed waits: first the outage itself, then the time in which it could still make the job fail.
    for connected, seconds in ((False, 7.5), (True, 5)):
        network.plug(1, connected)
        time.sleep(seconds)
    (lab / "done").touch()
    assert finish_alike(jobs)["outcome"] == "completed"


def test_a_run_does_not_inherit_from_one_that_was_just_killed(lab):
    with etcd_server(lab.folder) as port:
        nodes = Nodes(lab, "etcd", port)
        first, second = nodes.start_in_turn(2, QUICK, lab.script(LIVES), nnodes=2)
        ranks(lab, 0, 2)
        crash(first)
        crash(second)
        assert finish_alike(nodes.start_all(2, QUICK, lab.script("")))["outcome"] == "completed"


def test_a_node_can_be_stopped_though_its_leader_is_frozen(lab):
    port = Port()
    jobs = Nodes(lab, "c10d", port.number).start_all(2, "--node-timeout=3", lab.script(LIVES))
    ranks(lab, 0, 2)
    os.kill(jobs[0].supervisor_pid, signal.SIGSTOP)
    assert jobs[1].signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    os.kill(jobs[0].supervisor_pid, signal.SIGCONT)
    assert jobs[0].wait().result["outcome"] == "stopped"
