"""NCCL's counts and teardown, with one rank, and CUDA graphs. The timed loops are the durations under test."""

import json
import signal
import textwrap
import time

import pytest

HANG_TIMEOUT = 4
FAILS_WHEN_STILL = (f"--hang-timeout={HANG_TIMEOUT}", "--grace=2")
# A kernel is loaded when it is first used, which can take long and waits for the GPU. So each is used here once.
ON_THE_GPU = f"""
import rankwarden, torch, torch.distributed as dist

torch.cuda.set_device(0)
ones = torch.ones(1024, device="cuda")
torch.cuda._sleep(1)

def join():
    dist.init_process_group("nccl")
    reduce()

def reduce():
    dist.all_reduce(ones)
    torch.cuda.synchronize()

def outlast_the_timeout(action):
    until = time.monotonic() + {3 * HANG_TIMEOUT}
    while time.monotonic() < until:
        action()
        time.sleep(0.005)
    mark("outlasted")

def leave_a_collective_pending():
    torch.cuda._sleep(3 * 10**11)  # In clock cycles: two minutes or more.
    mark("completed", dist.all_reduce(ones, async_op=True).is_completed())
"""


def gpu_script(lab, body):
    return lab.script(ON_THE_GPU + textwrap.dedent(body))


def test_collectives_alone_are_progress(lab):
    # The stillness at the end shows that the clock was running.
    job = lab.run(*FAILS_WHEN_STILL, gpu_script(lab, "join(); outlast_the_timeout(reduce); idle()"))
    assert (lab / "outlasted").exists() and job.events("group_progressed")
    assert (job.status, job.culprit["cause"]) == (124, "hang")


def test_replays_of_a_graph_alone_are_progress(lab):
    body = """
        ones.add_(1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ones.add_(1)
        rankwarden.heartbeat()
        outlast_the_timeout(graph.replay)
        print(ones[0].item() > 100)
        idle()
    """
    job = lab.run(*FAILS_WHEN_STILL, gpu_script(lab, body))
    assert ((lab / "outlasted").exists(), job.stdout) == (True, "True\n")
    assert (job.status, job.culprit["cause"]) == (124, "hang")


def test_the_recorder_tells_a_pending_collective_from_finished_ones(lab):
    body = """
        from rankwarden.inside import unfinished

        def pending():
            return unfinished.read({dist.group.WORLD.group_name: [0]}, False)

        join()
        # torch's watchdog notes the end of a collective a moment later.
        while pending():
            time.sleep(0.01)
        before = pending()
        leave_a_collective_pending()
        mark("seen", json.dumps([before, pending()]))
        idle()
    """
    job = lab.start("--grace=2", gpu_script(lab, body))
    before, after = json.loads(lab.await_marks("seen")[0])
    job.signal(signal.SIGTERM).wait()
    assert before == []
    assert [(each["backend"], each["name"], each["elements"]) for each in after] == [("nccl", "all_reduce", 1024)]


def test_a_stall_behind_a_pending_collective_is_reported(lab):
    body = """
        def wait_for_the_gpu():
            torch.cuda.synchronize()

        join()
        rankwarden.heartbeat()
        leave_a_collective_pending()
        wait_for_the_gpu()
        mark("returned")
    """
    job = lab.run(*FAILS_WHEN_STILL, gpu_script(lab, body))
    assert (lab.await_marks("completed"), (lab / "returned").exists()) == (["False"], False)
    assert (job.status, job.culprit["cause"]) == (124, "hang")
    assert "in wait_for_the_gpu" in job.stderr


@pytest.mark.parametrize("end", ["dist.destroy_process_group()", "pass"], ids=["destroyed", "left open"])
def test_a_script_that_has_used_nccl_exits_cleanly(lab, end):
    job = lab.run(gpu_script(lab, f"join(); dist.all_reduce(ones, group=dist.new_group()); reduce(); {end}"))
    assert (job.status, job.result["outcome"], job.events("process_killed")) == (0, "completed", [])


@pytest.mark.parametrize("before", ["pass", "leave_a_collective_pending()"], ids=["idle", "a collective pending"])
def test_an_exception_ends_the_job_promptly(lab, before):
    body = f"join(); {before}; mark('raised', time.monotonic()); raise ValueError('bad batch')"
    job = lab.run("--grace=10", gpu_script(lab, body))
    took = time.monotonic() - float(lab.await_marks("raised")[0])
    assert (job.status, job.culprit["cause"], job.culprit["message"]) == (1, "exception", "ValueError: bad batch")
    # CUDA's own exit may wait for the kernel that still runs, and then only the end of the grace stops it.
    assert took < (10 if before == "pass" else 25)
