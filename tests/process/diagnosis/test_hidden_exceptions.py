"""An exception that never reaches the top of the script is still shown as the cause."""

import pytest

LOOP = """
    def train():
        for number in range(10**6):
            if (RANK, number) == (1, 5):
                raise ValueError("shard 7 is unreadable")
            step()
"""
ERROR = "ValueError: shard 7 is unreadable"


def assert_blamed(job, status=1, rank=1, cause="exception"):
    assert (job.status, job.culprit["rank"], job.culprit["cause"]) == (status, rank, cause)
    assert ERROR in job.culprit["message"]
    assert 'raise ValueError("shard 7 is unreadable")' in job.culprit["traceback"]


@pytest.mark.sweep_after_first
@pytest.mark.parametrize(
    ("clean_up", "flags"),
    [
        ("barrier()", ["--hang-timeout=2"]),
        ("barrier()", ["--hang-warning=6"]),
        ("time.sleep(1000)", ["--hang-timeout=2"]),
        ("dist.destroy_process_group()", []),
    ],
    ids=["a barrier", "a barrier, with no timeout", "a sleep", "destroying the group"],
)
def test_behind_a_finally_that_blocks(lab, stand_in, clean_up, flags):
    script = lab.torch_script(f"""{LOOP}
    join()
    try:
        train()
    finally:
        {clean_up}
    """)
    assert_blamed(lab.run("--nproc-per-node=3", *flags, script))


def test_behind_a_finally_whose_barrier_times_out(lab, warm):
    script = lab.torch_script(f"""{LOOP}
    join(timeout=2)
    try:
        train()
    finally:
        if RANK == 1:
            dist.barrier()
    """)
    assert_blamed(lab.run("--nproc-per-node=2", script))


def test_behind_a_finally_when_the_watchdogs_abort_every_rank_at_once(lab, stand_in):
    script = lab.torch_script(f"""{LOOP}
    join(timeout=3)
    try:
        train()
    finally:
        barrier()
    """)
    assert_blamed(lab.run("--nproc-per-node=3", script))


def test_behind_an_exit_in_a_handler_and_then_an_exit_hook_that_blocks(lab, stand_in):
    script = lab.torch_script(f"""{LOOP}
    import atexit
    join()
    atexit.register(dist.destroy_process_group)
    try:
        train()
    except ValueError:
        sys.exit(3)
    """)
    assert_blamed(lab.run("--nproc-per-node=2", script), status=1)


def test_an_exception_that_ends_in_exit_0_is_shown_with_the_early_exit(lab, stand_in):
    script = lab.torch_script(f"""{LOOP}
    join()
    try:
        train()
    except ValueError:
        os._exit(0)
    """)
    assert_blamed(lab.run("--nproc-per-node=2", script), cause="early_exit")


@pytest.mark.parametrize(
    "leave", ["sys.exit(3)", "os._exit(3)", "exit(3)", "import traceback; traceback.print_exc(); raise SystemExit(3)"]
)
def test_behind_an_exit_in_a_handler(lab, leave):
    script = lab.script(f"""
        try:
            raise ValueError("shard 7 is unreadable")
        except Exception:
            {leave}
    """)
    assert_blamed(lab.run(script), status=3, rank=0)


def test_under_hydra(lab):
    script = lab.script("""
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            raise ValueError("shard 7 is unreadable")
        main()
    """)
    assert_blamed(lab.run(script), rank=0)


@pytest.mark.parametrize("leave", ["sys.exit(3)", "os._exit(3)"])
def test_an_exception_that_was_dealt_with_is_not_the_cause_of_a_later_exit(lab, leave):
    script = lab.script(f"""
        import contextlib
        with contextlib.suppress(SystemExit):
            try:
                raise ValueError("long ago")
            except ValueError:
                sys.exit(2)
        {leave}
    """)
    job = lab.run(script)
    assert (job.status, job.culprit["cause"], job.culprit["traceback"]) == (3, "exit", None)


def test_the_ways_to_exit_can_still_be_pickled_and_called_in_a_worker(lab):
    script = lab.script("""
        import multiprocessing, pickle
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        for leave in (os._exit, sys.exit):
            (worker := multiprocessing.get_context("fork").Process(target=leave, args=[4])).start()
            worker.join()
            note(worker.exitcode)
    """)
    assert (lab.run(script).status, lab.notes) == (0, ["4", "4"])


def test_in_a_thread_whose_death_starves_the_rank(lab, each_backend):
    script = lab.torch_script("""
        import queue, threading
        threading.excepthook = lambda details: None
        batches = queue.Queue(2)
        def prefetch():
            for number in range(10**6):
                if (RANK, number) == (1, 9):
                    raise ValueError("shard 7 is unreadable")
                batches.put(number)
        join()
        threading.Thread(target=prefetch, name="prefetch", daemon=True).start()
        while True:
            batches.get()
            step()
    """)
    job = lab.run("--nproc-per-node=2", "--hang-timeout=2", script)
    assert_blamed(job, status=124, cause="hang")
    assert "its thread prefetch has died" in job.culprit["message"]


def test_a_job_that_trains_inside_a_handler_is_left_alone_and_not_blamed_for_it(lab, stand_in):
    script = lab.torch_script("""
        join()
        try:
            import no_such_kernel
        except ImportError:
            for number in range(10**6):
                if (RANK, number) == (1, 5):
                    time.sleep(1000)
                step()
    """)
    job = lab.run("--nproc-per-node=2", "--hang-warning=1", "--hang-timeout=7", script)
    assert (job.status, job.culprit["rank"], job.culprit["cause"]) == (124, 1, "hang")
    assert job.await_event("group_hung")["seconds"] >= 7


def test_the_last_screen_has_the_first_failure_if_it_differs_from_the_last(lab):
    script = lab.script("raise OSError('link flapped') if ATTEMPT < int(sys.argv[1]) else EOFError('torn checkpoint')")
    differs, same = (lab.run("--max-restarts=2", "--max-backoff=0", script, first) for first in (1, 3))
    last_screen = differs.stderr.rpartition("failed after")[2]
    assert "torn checkpoint" in last_screen
    assert "first failure, in attempt 0: rank 0" in last_screen and "link flapped" in last_screen
    assert "first failure" not in same.stderr
