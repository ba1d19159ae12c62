"""Who waits for whom is known from counts, wherever the ranks' stacks are."""

import pytest

from harness import wait_for

pytestmark = pytest.mark.usefixtures("warm")


def run(lab, ranks, body, *flags):
    job = lab.run("--nproc-per-node", ranks, *flags, lab.torch_script(body))
    return job, job.culprit and (job.status, job.culprit["rank"], job.culprit["cause"])


def test_a_stall_is_traced_through_a_subgroup(lab, each_backend):
    """Rank 0 waits for 1 and 2, and rank 1 for 2. Rank 0 has begun the fewest collectives."""
    body = """
        def read_batch(number):
            if (RANK, number) == (2, 10):
                time.sleep(1000)
        join()
        pair = new_group([1, 2])
        for number in range(10**6):
            read_batch(number)
            if RANK > 0:
                step(pair)
            gradients = dist.all_reduce(torch.ones(4), async_op=True)
            gradients.wait()
    """
    job, verdict = run(lab, 3, body, "--hang-timeout=2")
    assert verdict == (124, 2, "hang")
    assert "in read_batch" in job.culprit["traceback"]


def test_a_rank_that_has_begun_a_collective_and_gone_to_sleep_is_not_waiting(lab, stand_in):
    body = """
        join()
        pair = new_group([0, 1])
        for number in range(10**6):
            if RANK == 1:
                later = nccl.all_reduce(torch.ones(4))
                time.sleep(1000 * (number == 5))
                step(pair)
                later.item()
            else:
                step(pair)
                step()
    """
    assert run(lab, 2, body, "--hang-timeout=2")[1] == (124, 1, "hang")


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    "calls",
    ["dist.recv(x, RANK - 1); dist.send(x, RANK + 1)", "nccl.recv(x, RANK - 1).wait(); nccl.send(x, RANK + 1).wait()"],
    ids=["blocking", "asynchronous"],
)
def test_a_stall_is_traced_along_a_pipeline_whose_healthy_counts_differ(lab, stand_in, calls):
    receive, send = calls.split("; ")
    body = f"""
        join()
        x = torch.ones(4)
        for number in range(10**6):
            if RANK > 0:
                {receive}
            if (RANK, number) == (2, 10):
                nccl.native_wait(1000)
            if RANK < 3:
                {send}
    """
    assert run(lab, 4, body, "--hang-timeout=2")[1] == (124, 2, "hang")


def test_ranks_in_different_collectives_are_described_with_their_counts(lab):
    body = """
        join()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in range(11 if RANK == 0 else 10):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        dist.barrier()
    """
    job, verdict = run(lab, 2, body, "--hang-timeout=2")
    assert verdict == (124, None, "hang")
    _, first, second = job.culprit["message"].split("; ")
    assert first.startswith("the ranks are in different collectives: rank 0 is in a training step, in ")
    assert second.startswith("rank 1 is in barrier (") and second.endswith("after 10 steps")


def test_two_ranks_that_both_stall_are_listed_and_neither_is_named(lab, stand_in):
    body = """
        join()
        for number in range(10**6):
            if RANK > 0 and number == 5:
                time.sleep(1000)
            step()
    """
    job, verdict = run(lab, 3, body, "--hang-timeout=2")
    assert verdict == (124, None, "hang")
    assert "ranks 1, 2 are in no collective" in job.culprit["message"]


def test_with_the_recorder_turned_off_the_begun_counts_still_name_the_rank_and_that_is_said_once(lab, stand_in):
    script = lab.torch_script("""
        join()
        for number in range(10**6):
            if (RANK, number) == (1, 5):
                nccl.native_wait(1000)
            step()
    """)
    off = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}
    job = lab.run("--nproc-per-node=2", "--hang-timeout=2", "--max-restarts=1", "--grace=1", script, env=off)
    assert [each["culprit"]["rank"] for each in job.result["history"]] == [1, 1]
    assert job.stderr.count("keeps no record of which collectives have finished") == 1


def test_starting_the_recorder_leaves_no_variable_and_prints_nothing(lab):
    job = lab.run(lab.torch_script("join(); os.system('env')"))
    assert "BUFFER_SIZE" not in job.stdout + job.stderr and "RANK=0" in job.stdout


def test_a_watchdogs_abort_for_a_ranks_own_device_error_is_no_complaint(lab, stand_in):
    body = """
        join()
        for number in range(10**6):
            if (RANK, number) == (1, 5):
                nccl.abort_as_watchdog(
                    "Process group watchdog thread terminated with exception: CUDA error: uncorrectable ECC error"
                )
            step()
    """
    job, verdict = run(lab, 3, body)
    assert verdict == (134, 1, "signal")
    assert job.culprit["message"].startswith("CUDA error: uncorrectable ECC error")


def test_replaying_a_cuda_graph_is_progress(lab, stand_in):
    script = lab.torch_script("""
        join()
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        step(); optimizer.step()
        graph = nccl.mock_cuda_graph(0.1)
        for _ in range(40):
            graph.replay()
        mark("replayed")
        nccl.native_wait(1000)
    """)
    assert (lab.run("--hang-timeout=2", "--grace=0", script).status, (lab / "replayed").exists()) == (124, True)


def test_a_loop_with_a_collective_that_it_never_waits_for_outlives_its_peer(lab, stand_in):
    """At every sample it is in a call to torch, with an unfinished collective that needs the rank that has left."""
    body = """
        join()
        step()
        if RANK == 1:
            os._exit(0)
        forgotten = dist.all_reduce(torch.ones(1), async_op=True)
        x, until = torch.ones(300, 300), time.monotonic() + 12
        while time.monotonic() < until:
            torch.mm(x, x).sum().item(); nccl.LIBC.usleep(int(torch.tensor(200_000)))
        os._exit(0)
    """
    assert run(lab, 2, body)[0].status == 0


def test_a_rank_that_leaves_a_completed_job_early_is_named(lab):
    body = """
        join()
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        try:
            for number in range(40):
                if (RANK, number) == (1, 10):
                    raise ValueError("shard 7 is unreadable")
                step()
                optimizer.step()
        except Exception:
            pass
    """
    job, _ = run(lab, 3, body)
    assert (job.status, job.result["left_early"]) == (0, [{"role": "default", "rank": 1, "step": 10}])
    assert "warning: rank 1 left mid-training, after step 10" in job.stderr


def test_a_healthy_pipeline_with_subgroups_draws_no_such_warning(lab):
    body = """
        join()
        brief = new_group([0, 1, 2])
        step(brief)
        time.sleep(0.6)  # All probes see this count, and only rank 0's sees the next.
        step(brief)
        time.sleep(0.6 * (RANK == 0))
        dist.destroy_process_group(brief)
        pair, x = new_group([0, 1]), torch.ones(4)
        for number in range(5):
            if RANK > 0:
                dist.recv(x, RANK - 1)
            if RANK < 2:
                dist.send(x, RANK + 1)
                step(pair)
        dist.monitored_barrier()
    """
    job, _ = run(lab, 3, body)
    assert (job.status, job.result["left_early"], "warning" in job.stderr) == (0, [], False)


def test_the_default_warning_names_the_rank_and_the_job_goes_on(lab, stand_in):
    script = lab.torch_script("""
        join()
        for number in range(10):
            if (RANK, number) == (1, 5):
                await_mark("go")
            step()
    """)
    job = lab.start("--nproc-per-node=2", "--hang-warning=1", script)
    wait_for(lambda: "rank 1 stands out: the other ranks are waiting for it" in job.stderr)
    (lab / "go").touch()
    assert job.wait().status == 0
