"""Before the first step. The fixed waits here are the pauses under test."""

import pytest

from harness import wait_for

pytestmark = pytest.mark.usefixtures("warm")


@pytest.mark.parametrize(("leaver", "flags"), [(2, []), (0, ["--ranks-store=rank0"])])
def test_a_rank_that_exits_before_the_group_is_formed_is_named(lab, leaver, flags):
    script = lab.torch_script(f"""
        if RANK == {leaver}:
            sys.exit()
        join()
    """)
    job = lab.run("--nproc-per-node=3", *flags, script)
    assert (job.status, job.culprit["rank"], job.culprit["cause"]) == (1, leaver, "early_exit")
    assert "before the group was formed" in job.culprit["message"]


def test_a_rank_that_the_group_does_not_include_may_exit(lab):
    """The ranks that are left both wait in `init_process_group`, for a process that rank 1 has started."""
    script = lab.torch_script("""
        if RANK > 1:
            sys.exit()
        if RANK == 1 and os.fork() == 0:
            time.sleep(7)
            dist.init_process_group("gloo", rank=2, world_size=3)
            dist.barrier()
            os._exit(0)
        dist.init_process_group("gloo", rank=RANK, world_size=3)
        dist.barrier()
    """)
    assert lab.run("--nproc-per-node=4", script).status == 0


def test_a_start_that_stands_still_gets_a_warning_with_its_stack_and_goes_on(lab):
    script = lab.torch_script("""
        from torch.utils.file_baton import FileBaton
        def load_extension():
            FileBaton("lock").wait()
        if RANK == 1:
            load_extension()
        join()
    """)
    (lab / "lock").touch()
    job = lab.start("--nproc-per-node=2", "--hang-timeout=2", script)
    wait_for(lambda: "in load_extension" in job.stderr)
    assert "rank 1 stands out" in job.stderr
    (lab / "lock").unlink()
    assert job.wait().status == 0


def test_a_start_that_moves_on_while_its_stacks_are_taken_gets_no_warning(lab):
    script = lab.torch_script("""
        import rankwarden, threading
        asked, current_frames = threading.Event(), sys._current_frames
        sys._current_frames = lambda: asked.set() or current_frames()
        asked.wait()
        for _ in range(20):
            time.sleep(0.1)
            rankwarden.heartbeat()
    """)
    job = lab.run("--hang-warning=1", script)
    assert (job.status, job.events("group_still")) == (0, [])


def test_a_start_that_computes_gets_no_early_warning(lab):
    script = lab.torch_script("subprocess.call(['timeout', '4', 'sh', '-c', 'while :; do :; done'])")
    job = lab.run("--hang-warning=1", script)
    assert (job.status, job.events("group_still")) == (0, [])


def test_the_start_timeout_fails_an_attempt_however_busy_it_is_and_names_the_rank(lab):
    script = lab.torch_script("""
        def compile_kernels():
            while True:
                pass
        if RANK == 1:
            compile_kernels()
        join()
    """)
    job = lab.run("--nproc-per-node=2", "--start-timeout=15", script)
    assert (job.status, job.culprit["rank"], job.culprit["cause"]) == (124, 1, "hang")
    assert "in compile_kernels" in job.culprit["traceback"]


def test_the_start_timeout_is_for_each_attempt_and_ends_with_the_first_progress(lab):
    script = lab.script("""
        import rankwarden
        if ATTEMPT == 0:
            idle()
        rankwarden.heartbeat()
        time.sleep(4)
    """)
    job = lab.run("--start-timeout=2", "--max-restarts=1", script)
    assert (job.status, [each["culprit"]["cause"] for each in job.result["history"]]) == (0, ["hang"])
