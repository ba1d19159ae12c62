"""On NCCL a dead peer raises no error. The grace here is endless, so only a release ends a blocked rank."""

import pytest
import torch

from harness import alive, wait_for

pytestmark = pytest.mark.usefixtures("stand_in")
ENDLESS = "--grace=1000"
HANDLER = "signal.signal(signal.SIGTERM, lambda *_: note(f'handler {RANK}'))"
needs_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"),
    reason="the stand-in runs on gloo, which has no flight recorder in this torch",
)


def released(job):
    return sorted(each["rank"] for each in job.events("process_released"))


@pytest.mark.sweep_after_first
@needs_recorder
@pytest.mark.parametrize("crash", ["os.kill(os.getpid(), signal.SIGKILL)", "raise ValueError('bad batch')"])
def test_ranks_that_wait_for_a_dead_one_are_released_also_through_a_subgroup(lab, crash):
    """Rank 0 shares no waiting group with rank 2: it waits for rank 1, which waits for rank 2."""
    script = lab.torch_script(f"""
        {HANDLER}
        join()
        pairs = new_group([1, 2]), new_group([0, 1])
        for number in range(10):
            if (RANK, number, ATTEMPT) == (2, 5, 0):
                {crash}
            if RANK > 0:
                step(pairs[0])
            if RANK < 2:
                step(pairs[1])
        barrier()
    """)
    job = lab.run("--nproc-per-node=3", "--max-restarts=1", ENDLESS, script)
    assert (job.status, job.result["history"][0]["culprit"]["rank"], released(job)) == (0, 2, [0, 1])


def test_a_pipeline_is_released(lab):
    script = lab.torch_script(f"""
        {HANDLER}
        join()
        x = torch.ones(4)
        for number in range(10**6):
            if RANK > 0:
                nccl.recv(x, RANK - 1).wait()
            if (RANK, number) == (2, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            if RANK < 3:
                nccl.send(x, RANK + 1).wait()
    """)
    job = lab.run("--nproc-per-node=4", ENDLESS, script)
    assert (job.culprit["rank"], released(job)) == (2, [0, 1, 3])


@pytest.mark.parametrize(
    "work",
    [
        "nccl.native_wait(4)",
        "nccl.all_reduce(torch.ones(1)); nccl.native_wait(4)",
        "nccl.all_reduce(torch.ones(1)); save_weights()",
        "threading.Thread(target=save_weights).start(); step()",
    ],
    ids=["no collective", "a collective that it is not seen to wait for", "a save", "a save in a thread"],
)
def test_a_rank_that_may_be_saving_keeps_its_grace(lab, work):
    script = lab.torch_script(f"""
        import threading
        def save_weights():
            torch.ones(1) and nccl.LIBC.usleep(10**6) + nccl.LIBC.sleep(3)
            mark("whole")
        {HANDLER}
        join()
        if RANK == 1:
            await_mark("working")
            os.kill(os.getpid(), signal.SIGKILL)
        mark("working")
        {work}
        mark("whole")
        os._exit(0)
    """)
    job = lab.run("--nproc-per-node=2", ENDLESS, script)
    assert (job.culprit["rank"], (lab / "whole").exists()) == (1, True)


def test_survivors_may_save_together_in_a_group_of_their_own(lab):
    script = lab.torch_script("""
        def save_together(*_):
            if RANK == 1:
                mark("pid", os.getpid())
                await_mark("go")
            step(pair)
            note(f"saved {RANK}")
            os._exit(0)
        signal.signal(signal.SIGTERM, save_together)
        join()
        pair = new_group([0, 1])
        step()
        if RANK == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        idle()
    """)
    job = lab.start("--nproc-per-node=3", ENDLESS, script)
    (pid,) = lab.await_marks("pid")
    lab.call("sleep", 3)  # Several times as long as a release takes.
    assert alive(pid)
    (lab / "go").touch()
    assert (job.wait().status, sorted(lab.notes), released(job)) == (137, ["saved 0", "saved 1"], [])


@needs_recorder
def test_a_shell_around_a_released_rank_still_cleans_up(lab):
    script = lab.torch_script(f"""
        {HANDLER}
        join()
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        step()
    """)
    wrapper = f"trap : TERM; python {script}; code=$?; touch cleaned$RANK; exit $code"
    job = lab.run("--nproc-per-node=2", ENDLESS, "--no-python", "sh", "-c", wrapper)
    assert (job.culprit["rank"], released(job), (lab / "cleaned0").exists()) == (1, [0], True)


@needs_recorder
def test_a_stop_releases_a_rank_whose_peer_has_obeyed_it(lab):
    script = lab.torch_script("""
        on_term(lambda: None)
        join()
        mark(f"up{RANK}")
        step() if RANK == 0 else idle()
    """)
    job = lab.start("--nproc-per-node=2", ENDLESS, script)
    lab.await_marks("up0", "up1")
    wait_for(lambda: "in step" in lab.rankwarden("stacks").stdout)
    job.signal(15).wait()
    assert (job.result["outcome"], released(job)) == ("stopped", [0])


@pytest.mark.sweep
@needs_recorder
def test_each_of_several_crashes_gets_a_working_group(lab):
    script = lab.torch_script(f"""
        {HANDLER}
        join()
        total = torch.tensor([RANK + 1.0 + ATTEMPT])
        nccl.all_reduce(total).item()
        note(total.item())
        barrier()
        if RANK == ATTEMPT % 2 and ATTEMPT < 4:
            await_mark(f"waiting{{ATTEMPT}}")
            [lambda: os._exit(1), os.abort, lambda: 1 / 0, lambda: sys.exit(2)][ATTEMPT]()
        mark(f"waiting{{ATTEMPT}}")
        step()
    """)
    job = lab.run("--nproc-per-node=2", "--max-restarts=4", "--max-backoff=0", ENDLESS, script)
    assert (job.status, [past["culprit"]["rank"] for past in job.result["history"]]) == (0, [0, 1, 0, 1])
    assert [float(each) for each in lab.notes if "handler" not in each] == sorted([3, 5, 7, 9, 11] * 2)
