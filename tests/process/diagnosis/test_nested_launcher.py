"""A torchrun inside a rank of `run`, and shell scripts around a rank. The ranks import no torch unless they must."""

import signal

import pytest

from harness import wait_for


def test_the_rank_of_the_launchers_last_attempt_is_blamed(lab):
    lab.script(
        """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        mark(f"up{attempt}-{RANK}")
        await_mark(*(f"up{attempt}-{rank}" for rank in range(3)))
        if RANK == 1 + attempt:
            raise ValueError(f"bad batch {attempt}")
        idle()
        """
    )
    script = lab.file("train.sh", "torchrun --nproc-per-node 3 --max-restarts 1 job.py")
    job = lab.run("--no-python", "bash", script)
    assert (job.status, job.culprit["rank"], job.culprit["message"]) == (1, 2, "ValueError: bad batch 1")
    assert [each["rank"] for each in job.result["victims"]] == [0, 1]
    assert job.stderr.count("rankwarden exec") == 1


def test_a_failure_that_the_launcher_gets_over_does_not_fail_the_job(lab):
    lab.script('assert RANK == 0 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"')
    job = lab.run("-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "job.py")
    assert (job.status, job.result["attempts"]) == (0, 1) and "AssertionError" in job.stderr


def test_a_killed_rank_is_blamed_and_not_an_earlier_launchs(lab):
    lab.script(
        """
        assert sys.argv[1] == "second" or RANK == 1
        mark(f"up{RANK}")
        if sys.argv[1] == "second":
            await_mark("up0")
            os.kill(os.getpid(), signal.SIGKILL) if RANK else idle()
        """
    )
    driver = """
        import contextlib
        from torch.distributed.run import main

        with contextlib.suppress(Exception):
            main(["--nproc-per-node=2", "job.py", "first"])
        main(["--nproc-per-node=2", "job.py", "second"])
    """
    job = lab.run(lab.file("driver.py", driver))
    assert (job.status, job.culprit["rank"], job.culprit["cause"]) == (128 + signal.SIGKILL, 1, "signal")


def test_a_program_that_outlives_a_failed_launch_is_blamed_for_its_own_error(lab):
    lab.script("sys.exit(3)")
    driver = """
        import contextlib
        from torch.distributed.run import main

        with contextlib.suppress(Exception):
            main(["job.py"])
        raise KeyError("its own")
    """
    assert lab.run(lab.file("driver.py", driver)).culprit["message"] == "KeyError: 'its own'"


def test_the_rank_that_hangs_is_blamed(lab):
    lab.torch_script("join(); step(); step()\nidle() if RANK else step()")
    job = lab.run("--hang-timeout", 2, "--no-python", "torchrun", "--nproc-per-node=2", "--max-restarts=3", "job.py")
    assert (job.status, job.culprit["rank"], job.culprit["cause"], job.result["cut_short"]) == (124, 1, "hang", [])


@pytest.mark.parametrize(
    ("wrapper", "warning"),
    [
        ("PYTHONPATH=src", "replaced PYTHONPATH"),
        ("exec env -i PATH=$PATH", "cleared the environment"),
    ],
)
def test_a_wrapper_that_keeps_the_probe_out_is_reported_while_the_job_runs(lab, wrapper, warning):
    lab.script('await_mark("told")')
    job = lab.start("--nproc-per-node", 2, "--no-python", "sh", "-c", f"python -c pass; {wrapper} python job.py")
    wait_for(lambda: f"job.py) runs without the probe, because a wrapper has {warning}" in job.stderr, "the warning")
    (lab / "told").touch()
    assert job.wait().status == 0 and job.stderr.count("warning: ") == 1


def test_of_a_job_files_wrappers_only_the_one_that_replaces_pythonpath_is_reported(lab):
    roles = [
        (name, 'await_mark("told")', {"command": ["sh", "-c", f"{before} PYTHONPATH={path} python {name}.py"]})
        for name, before, path in (("adds", "", "src:$$PYTHONPATH"), ("replaces", "sleep 0.3;", "src"))
    ]
    job = lab.up(*roles)
    wait_for(lambda: "runs without the probe" in job.stderr, "the warning")
    (lab / "told").touch()
    assert "replaces.py) runs without" in job.wait().stderr and "adds.py" not in job.stderr


def test_a_wrapper_that_adds_to_an_empty_pythonpath_gets_the_current_folder_as_under_torchrun(lab):
    lab.env.pop("PYTHONPATH", None)
    lab.file("tools/job.py", "import os, sys; print(os.getcwd() in sys.path)")
    line = "python tools/job.py; PYTHONPATH=$PYTHONPATH:src python tools/job.py"
    assert lab.run("--no-python", "sh", "-c", line).stdout == lab.call("sh", "-c", line).stdout == "False\nTrue\n"


@pytest.mark.parametrize(("name", "first"), [("train.sh", ""), ("train", "#!/usr/bin/env bash\n")])
def test_a_shell_script_given_to_python_gets_a_hint(lab, name, first):
    lab.file(name, first + "export A=1\ntorchrun job.py")
    job = lab.run("--nproc-per-node", 2, name)
    assert job.status == 1 and job.stderr.count(f"`rankwarden exec -- bash {name}`") == 1
    assert f"`--no-python bash {name}`" in job.stderr


def test_python_in_a_file_that_looks_like_a_shell_script_runs_as_under_torchrun(lab):
    job = lab.run(lab.file("train.sh", "#!/bin/sh\nprint('ran')"))
    assert (job.status, job.stdout) == (0, "ran\n") and "shell script" not in job.stderr
