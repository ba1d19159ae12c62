"""One job on several nodes, over PyTorch's TCPStore and over etcd."""

import json
import os
import signal

from harness import alive, orderly, require_root, role, wait_for
from nodes import Nodes, finish_alike
from rankwarden.system.ports import Port
from strain import failing_forks

RECORD = """
    note(" ".join(os.environ[name] for name in ("TORCHELASTIC_RESTART_COUNT", "GROUP_RANK", "RANK", "WORLD_SIZE")))
"""


def test_a_failure_on_one_node_stops_all_and_every_node_shows_it(lab, nodes):
    script = lab.script("""
        on_term(lambda: mark(f"stopped{RANK}"))
        mark(f"up{RANK}")
        await_mark(*(f"up{rank}" for rank in range(6)))
        if RANK == 3:
            raise ValueError("bad batch")
        idle()
    """)
    jobs = nodes.start_all(3, "--nproc-per-node=2", script)
    result = finish_alike(jobs)
    assert (result["outcome"], result["exit_code"]) == ("failed", 1)
    assert [result["culprit"][key] for key in ("rank", "node", "cause")] == [3, 1, "exception"]
    assert sorted(victim["rank"] for victim in result["victims"]) == [0, 1, 2, 4, 5]
    assert all('raise ValueError("bad batch")' in job.stderr for job in jobs)
    assert all((lab / f"stopped{rank}").exists() for rank in (0, 1, 2, 4, 5))


def test_nodes_that_fail_in_turn_share_one_count_of_attempts(lab, nodes):
    script = lab.script(
        RECORD
        + """
    mark(f"up{ATTEMPT}.{RANK}")
    await_mark(*(f"up{ATTEMPT}.{rank}" for rank in range(3)))
    if RANK == ATTEMPT:
        sys.exit(10 + RANK)
    idle()
    """
    )
    result = finish_alike(nodes.start_all(3, "--max-restarts=2", script))
    assert (result["exit_code"], result["attempts"]) == (12, 3)
    assert [each["culprit"]["node"] for each in result["history"]] == [0, 1, 2]
    assert sorted(lab.notes) == [f"{attempt} {node} {node} 3" for attempt in range(3) for node in range(3)]


def test_nodes_with_no_names_meet_over_ipv6_and_train(lab, network, meet):
    script = lab.torch_script("""
        join()
        total = torch.ones(1)
        dist.all_reduce(total)
        note(f"{os.environ['MASTER_ADDR']} {total.item():.0f}")
    """)
    del lab.env["GLOO_SOCKET_IFNAME"]
    nameless = ["unshare", "--uts", "sh", "-c", 'hostname "nameless-$$.invalid" && exec "$@"', "sh"]
    nodes = meet("fd78::1", prefix=network.inside(0))
    jobs = [nodes.start(node, script, nnodes=2, prefix=[*network.inside(node), *nameless]) for node in range(2)]
    assert finish_alike(jobs)["outcome"] == "completed"
    assert lab.notes == ["fd78::1 2"] * 2


def test_a_node_that_finishes_first_waits_and_shares_a_late_failure(lab, nodes):
    script = lab.script("""
        if RANK == ATTEMPT % 2:
            sys.exit(0)
        await_mark(f"go{ATTEMPT}")
        sys.exit(7 if ATTEMPT < 2 else 0)
    """)
    jobs = nodes.start_all(2, "--max-restarts=2", script)
    for attempt in range(3):
        early = jobs[attempt % 2]
        early.await_event("process_exited", attempt + 1)
        assert early.process.poll() is None
        (lab / f"go{attempt}").touch()
    result = finish_alike(jobs)
    assert result["outcome"] == "completed"
    assert [each["culprit"]["rank"] for each in result["history"]] == [1, 0]


def test_the_culprit_is_found_though_the_clocks_disagree(lab, nodes):
    require_root()
    script = lab.torch_script("""
        join()
        for count in range(1000):
            if RANK == 1 and count == 5:
                import atexit
                atexit.register(time.sleep, 0.5)
                raise KeyError("mine")
            step()
    """)
    ahead = ["unshare", "--time", "--monotonic=100000", "--fork", "--kill-child"]
    jobs = [nodes.start(node, script, nnodes=3, prefix=ahead * (node == 1)) for node in range(3)]
    culprit = finish_alike(jobs)["culprit"]
    assert (culprit["rank"], culprit["message"]) == (1, "KeyError: 'mine'")


def test_a_rank_that_leaves_early_is_blamed_from_another_node(lab, nodes):
    script = lab.torch_script("""
        join()
        for count in range(1000):
            if RANK == 1 and count == 5:
                break
            step()
    """)
    culprit = finish_alike(nodes.start_all(2, script))["culprit"]
    assert (culprit["rank"], culprit["cause"]) == (1, "early_exit")


def test_a_hang_is_traced_to_its_node_and_any_node_shows_the_whole_job(lab, nodes):
    script = lab.torch_script("""
        def dawdle():
            mark("stuck")
            idle()
        join()
        for count in range(10**6):
            if RANK == 2 and count > 10 and (HERE / "hang").exists():
                dawdle()
            step()
    """)
    jobs = nodes.start_all(3, "--hang-timeout=4", script)
    for job in jobs:
        job.await_event("group_progressed")
    status = json.loads(lab.rankwarden("status", "--json", jobs[1].run_dir).stdout)
    assert [(each["node"], each["rank"]) for each in status["processes"]] == [(0, 0), (1, 1), (2, 2)]
    assert all(each["memory_bytes"] for each in status["processes"])
    assert "NODE" in lab.rankwarden("status").stdout
    stacks = lab.rankwarden("stacks", "--no-native", jobs[1].run_dir).stdout
    assert stacks.count("job.py") and any(word in stacks for word in ("rank 2", "ranks 0-2", ", 2 ("))
    (lab / "hang").touch()
    result = finish_alike(jobs)
    assert (result["exit_code"], result["culprit"]["node"], result["culprit"]["cause"]) == (124, 2, "hang")
    assert "dawdle" in result["culprit"]["traceback"]


def test_stacks_that_are_too_long_for_a_message_arrive_cut(lab, nodes):
    script = lab.script("""
        import rankwarden, threading
        def dive(depth):
            return dive(depth - 1) if depth else (deep.release(), done.wait())
        dive.__code__ = dive.__code__.replace(co_filename="/long" * 20)
        deep, done = threading.Semaphore(0), threading.Event()
        for _ in range(8):
            threading.Thread(target=dive, args=(90,)).start()
            deep.acquire()
        rankwarden.heartbeat()
        mark(f"up{RANK}")
        await_mark("done")
        done.set()
    """)
    jobs = [nodes.start(node, f"--nproc-per-node={count}", script, nnodes=2) for node, count in enumerate([1, 30])]
    lab.await_marks(*(f"up{rank}" for rank in range(31)))
    wait_for(lambda: "frames cut to fit" in lab.rankwarden("stacks", "--no-native", jobs[0].run_dir).stdout, "stacks")
    (lab / "done").touch()
    assert finish_alike(jobs)["outcome"] == "completed"


def test_a_node_that_is_quiet_while_another_works_is_not_hung(lab, nodes):
    script = lab.script("""
        import rankwarden
        rankwarden.heartbeat()
        if RANK == 0:
            await_mark("done")
        for _ in range(50 * RANK):
            rankwarden.heartbeat()
            time.sleep(0.1)
        mark("done")
    """)
    assert finish_alike(nodes.start_all(2, "--hang-timeout=2", script))["outcome"] == "completed"


def test_a_stop_on_one_node_has_every_rank_save_the_same_step(lab, nodes):
    script = lab.torch_script("""
        import rankwarden, random
        join()
        count = 0
        while not rankwarden.should_stop():
            count += 1
            time.sleep(random.random() / 100)
            step()
            if count == 10:
                mark(f"up{RANK}")
        note(count)
    """)
    jobs = nodes.start_all(2, "--nproc-per-node=2", script)
    lab.await_marks(*(f"up{rank}" for rank in range(4)))
    jobs[1].signal(signal.SIGTERM)
    assert finish_alike(jobs)["outcome"] == "stopped"
    assert jobs[0].status == -signal.SIGTERM
    assert len(lab.notes) == 4 and len(set(lab.notes)) == 1


def test_stages_keep_their_order_across_nodes_and_share_named_ports(lab, nodes):
    sink = """
        import socket
        server = socket.create_server(("", int(sys.argv[1])))
        on_term(lambda: note("stop sink"))
        note("start sink")
        idle()
    """
    trainer = """
        import socket
        def stop():
            if RANK == 1:
                await_mark("first_has_gone")
            socket.create_connection((sys.argv[1], int(sys.argv[2]))).close()
            note("stop trainer")
        on_term(stop)
        note("start trainer")
        idle()
    """
    job_file = lab.job_file(
        role("sink", sink, kind="sink", on="first", command="python sink.py ${port.log}", ready={"tcp": "${port.log}"}),
        orderly("server", kind="rpc"),
        role("trainer", trainer, command="python trainer.py ${master_addr} ${port.log}"),
        on_finish=["sh", "-c", "echo finish >> notes"],
    )
    jobs = nodes.start_all(2, job_file, command="up")
    wait_for(lambda: lab.notes.count("start trainer") == 2)
    stopping = lab.start(jobs[1].run_dir, command="stop", run_dir=None)
    jobs[0].await_event("process_exited")
    (lab / "first_has_gone").touch()
    assert finish_alike(jobs)["exit_code"] == 143
    assert stopping.wait().status == 0
    stages = ["sink", "server", "server", "trainer", "trainer"]
    expected = [*(f"start {name}" for name in stages), *(f"stop {name}" for name in stages[::-1])]
    assert [line for line in lab.notes if line != "finish"] == expected
    assert lab.notes.count("finish") == 1


def test_restart_and_signal_reach_every_node(lab, nodes):
    script = lab.script("""
        signal.signal(signal.SIGUSR1, lambda *_: mark(f"saved{RANK}"))
        mark(f"up{ATTEMPT}.{RANK}")
        await_mark("saved0", "saved1")
    """)
    jobs = nodes.start_all(2, script)
    lab.await_marks("up0.0", "up0.1")
    assert lab.rankwarden("restart", jobs[1].run_dir).returncode == 0
    lab.await_marks("up1.0", "up1.1")
    assert lab.rankwarden("signal", "job", "USR1").returncode == 0
    assert [finish_alike(jobs)[key] for key in ("outcome", "attempts")] == ["completed", 2]


def test_an_elastic_job_grows_and_shrinks_at_no_cost(lab, nodes):
    script = lab.script(RECORD + "    await_mark('done')")
    options = {"nnodes": "2:3", "conf": ["last_call_timeout=0.1"]}
    first, second = (nodes.start(node, script, **options) for node in range(2))
    wait_for(lambda: len(lab.notes) == 2)
    third = nodes.start(2, script, **options)
    wait_for(lambda: len(lab.notes) == 5)
    spare = nodes.start(3, script, **options)
    assert spare.await_event("nodes_agreed")["node"] is None
    assert spare.signal(signal.SIGTERM).wait().result["outcome"] == "stopped"
    assert second.signal(signal.SIGTERM).wait().status == -signal.SIGTERM
    wait_for(lambda: len(lab.notes) == 7)
    (lab / "done").touch()
    result = finish_alike([first, third])
    assert (result["outcome"], result["attempts"], result["history"]) == ("completed", 3, [])
    assert sorted(lab.notes) == ["0 0 0 2", "0 1 1 2", "1 0 0 3", "1 1 1 3", "1 2 2 3", "2 0 0 2", "2 1 1 2"]


def test_waiting_nodes_say_who_is_missing_and_give_up_in_time(lab, nodes):
    jobs = [nodes.start(node, lab.script(""), nnodes=4, conf=["join_timeout=12"]) for node in (0, 2)]
    result = finish_alike(jobs)
    assert result["outcome"] == "failed"
    assert "needs 4 nodes" in result["culprit"]["message"]
    assert all("2 of 4 are here" in job.stderr and "not yet node 1, 3" in job.stderr for job in jobs)


def test_a_node_on_other_terms_or_with_another_secret_is_kept_out(lab, nodes):
    script = lab.script("note(os.environ.get('RANKWARDEN_SECRET'))")
    secret = {"RANKWARDEN_SECRET": "ours"}
    first = nodes.start(0, script, nnodes=2, env=secret)
    first.await_event("nodes_awaited")
    other_terms = nodes.start(1, "--node-timeout=20", script, nnodes=2, env=secret)
    intruder = nodes.start(1, script, nnodes=2, env={"RANKWARDEN_SECRET": "theirs"})
    wait_for(lambda: "RANKWARDEN_SECRET must be the same" in intruder.stderr)
    assert intruder.signal(signal.SIGTERM).wait().status != 0
    assert other_terms.wait().status == 1
    assert "--node-timeout is 20 here, but 15 on" in other_terms.stderr
    assert not lab.notes
    assert finish_alike([first, nodes.start(1, script, nnodes=2, env=secret)])["outcome"] == "completed"
    assert lab.notes == ["None"] * 2


def test_a_healthy_job_outlives_a_nodes_store_helper(lab, nodes):
    jobs = nodes.start_all(2, lab.script("mark(f'up{RANK}'); await_mark('done')"))
    lab.await_marks("up0", "up1")
    helper = jobs[1].await_event("store_helper_started")["pid"]
    os.kill(helper, signal.SIGKILL)
    jobs[1].await_event("store_helper_started", 2)
    assert not alive(helper)
    (lab / "done").touch()
    assert [finish_alike(jobs)[key] for key in ("outcome", "attempts")] == ["completed", 1]


def test_a_store_helper_that_cannot_be_forked_at_first_is_tried_again(lab, nodes):
    jobs = nodes.start_all(2, "--node-timeout=60", lab.script("mark(f'up{RANK}'); await_mark('done')"))
    lab.await_marks("up0", "up1")
    helper = jobs[1].await_event("store_helper_started")["pid"]
    with failing_forks(jobs[1].supervisor_pid):
        os.kill(helper, signal.SIGKILL)
        wait_for(lambda: not os.path.exists(f"/proc/{helper}"), "the helper to be reaped")
        # The supervisor has tried to fork by the time that it has answered this.
        lab.rankwarden("status", jobs[1].run_dir)
        assert len(jobs[1].events("store_helper_started")) == 1
    jobs[1].await_event("store_helper_started", 2)
    (lab / "done").touch()
    assert [finish_alike(jobs)[key] for key in ("outcome", "attempts")] == ["completed", 1]


def test_a_store_helper_that_cannot_run_ends_the_node_with_the_reason(lab):
    nodes = Nodes(lab, "static", (port := Port()).number)
    lab.file("hides/sitecustomize.py", "import sys; sys.modules['torch'] = None")
    env = {"PYTHON_EXEC": "/no/python", "PYTHONPATH": str(lab / "hides")}
    job = nodes.start(1, "--no-python", "true", nnodes=2, env=env).wait()
    assert "cannot run /no/python" in job.culprit["message"]
    port.release()


def test_a_python_exec_that_is_meant_for_ranks_does_not_run_the_store_helper(lab):
    nodes = Nodes(lab, "static", (port := Port()).number)
    wrapper = lab.file("bind.sh", '#!/bin/sh\necho "rank $RANK" >> notes\nexec python "$@"')
    os.chmod(wrapper, 0o755)
    assert finish_alike(nodes.start_all(2, lab.script(""), env={"PYTHON_EXEC": wrapper}))["outcome"] == "completed"
    assert sorted(lab.notes) == ["rank 0", "rank 1"]
    port.release()


def test_the_same_endpoint_and_id_serve_a_second_run(lab, nodes):
    for code in (3, 0):
        assert finish_alike(nodes.start_all(2, lab.script(f"sys.exit({code})")))["exit_code"] == code


def test_a_node_that_fails_the_preflight_is_named_and_replaced_for_free(lab, nodes):
    check = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done; test $$NAME != bad"]
    job_file = lab.job_file(role("rank", "note(os.environ['NAME'])"), preflight={"commands": [check]})
    jobs = {}
    for node, name in enumerate(["first", "bad", "spare"]):
        jobs[name] = nodes.start(node, job_file, command="up", nnodes=2, env={"NAME": name})
        if node:
            jobs[name].await_event("nodes_agreed")
    (lab / "go").touch()
    assert finish_alike([jobs["first"], jobs["spare"]])["history"] == []
    assert jobs["bad"].wait().culprit["cause"] == "preflight"
    assert sorted(lab.notes) == ["first", "spare"]


def test_a_warm_start_that_differs_on_one_node_starts_the_attempt_again_on_all(lab, nodes):
    lab.file("site-packages/einops.py", "")
    lab.file("site-packages/timm.py", "import os, einops; LEVEL = os.environ.get('LEVEL')")
    script = lab.script("""
        if (ATTEMPT, RANK) == (1, 1):
            os.environ["LEVEL"] = "resumed"
        import timm
        mark(f"up{ATTEMPT}.{RANK}", timm.LEVEL)
        await_mark(f"up{ATTEMPT}.0", f"up{ATTEMPT}.1")
        sys.exit(ATTEMPT == 0)
    """)
    jobs = nodes.start_all(2, "--max-restarts=1", script, env={"PYTHONPATH": str(lab / "site-packages")})
    result = finish_alike(jobs)
    assert (result["outcome"], result["attempts"], len(result["history"])) == ("completed", 2, 1)
    assert lab.await_marks("up1.0", "up1.1") == ["None", "resumed"]
    assert [len(job.events("attempt_repeated")) for job in jobs] == [1, 1]
