"""Scripts that complete by themselves do the same under `rankwarden exec`."""

import os
import signal

import pytest

from harness import wait_for

#: What `exec` uses of torch's launcher, without the cost of importing torch.
LAUNCHER = """
    import argparse

    def get_args_parser():
        parser = argparse.ArgumentParser()
        parser.add_argument("training_script")
        parser.add_argument("training_script_args", nargs="*")
        return parser

    def run(args):
        print("torch's own")

    def main(words=None):
        run(get_args_parser().parse_args(words))

    if __name__ == "__main__":
        main()
"""
SHOWS_PATH = 'print([each for each in sys.path if each.startswith(os.getcwd())], "RANKWARDEN_JOB" in os.environ)'


def start(lab, script, *options):
    return lab.start(*options, "--", "bash", lab.file("train.sh", script), command="exec")


def with_small_torch(lab):
    lab.file("small/torch/__init__.py", "")
    lab.file("small/torch/distributed/run.py", LAUNCHER)
    lab.env["PYTHONPATH"] = str(lab / "small")


@pytest.mark.parametrize(
    ("setting", "launcher"),
    [
        ("export PYTHONPATH=${PYTHONPATH:-src}", "torchrun"),
        ('source "$(dirname "$0")/tools/env"', "torchrun"),
        ("export PYTHONPATH=src${PYTHONPATH:+:${PYTHONPATH}}", "python -m torch.distributed.run"),
        (
            'if [ -z "${PYTHONPATH:-}" ]; then PYTHONPATH=src; else PYTHONPATH=src:$PYTHONPATH; fi; export PYTHONPATH',
            "python -m torch.distributed.run",
        ),
    ],
    ids=["default", "sourced", "if-set", "if-else"],
)
def test_a_script_that_asks_whether_pythonpath_is_set(lab, setting, launcher):
    lab.env.pop("PYTHONPATH", None)
    lab.file("tools/env", '[ -z "$PYTHONPATH" ] && export PYTHONPATH=src')
    lab.file("tools/job.py", "import os, sys\n" + SHOWS_PATH)
    expected = [str(lab / "tools"), str(lab / "src")]
    job = start(lab, f"{setting}\npython tools/job.py\n{launcher} tools/job.py").wait()
    assert job.stdout == f"{expected} False\n{expected} True\n"
    job = lab.run("--no-python", "bash", lab.file("rank.sh", f"{setting}\npython tools/job.py"))
    assert job.stdout == f"{expected} True\n"


def test_a_script_that_asks_where_torchrun_is(lab):
    lab.script('print("RANKWARDEN_JOB" in os.environ)')
    job = start(lab, "$(dirname $(which torchrun))/python job.py; $(command -v torchrun) job.py").wait()
    assert job.stdout == "False\nTrue\n"


def test_a_launcher_that_was_looked_up_earlier_is_the_one_that_runs(lab):
    lab.script('print("ran")')
    driver = """
        import os, shutil, subprocess
        subprocess.run([shutil.which("torchrun"), "job.py"], env=os.environ | {"PATH": "/usr/bin"}, check=True)
    """
    job = lab.run("--", "python", lab.file("driver.py", driver), command="exec")
    assert (job.status, job.stdout) == (0, "ran\n")


def test_a_sitecustomize_that_the_script_puts_first(lab):
    lab.file("src/sitecustomize.py", "import sys; sys.theirs = True")
    lab.script('print(sys.theirs, "RANKWARDEN_JOB" in os.environ, os.environ["PYTHONPATH"].count("inside/boot"))')
    lab.env["PYTHONPATH"] = "other"
    assert start(lab, "PYTHONPATH=src:$PYTHONPATH torchrun job.py").wait().stdout == "True True 1\n"


def test_a_script_that_signals_its_own_process_group_has_not_stopped_exec(lab):
    script = """
        sleep 1000 &
        until [ "$(cat /proc/$!/comm)" = sleep ]; do :; done
        trap '' TERM; kill 0; wait; trap - TERM
        torchrun --no-python echo ran
    """
    job = start(lab, script).wait()
    assert (job.status, job.stdout) == (0, "ran\n")


def test_sigusr1_reaches_a_script_that_also_traps_its_exit(lab):
    lab.script('mark("up"); await_mark("warned")')
    job = start(lab, "trap true EXIT\ntrap 'touch warned' SIGUSR1\ntorchrun job.py &\nwait; wait")
    lab.await_marks("up")
    assert job.signal(signal.SIGUSR1).wait().status == 0


@pytest.mark.parametrize(
    "script",
    [
        "(torchrun --no-python touch began; python job.py) & until [ -e began ]; do sleep 0.02; done",
        "(python job.py; torchrun --no-python true) &",
        "python -c \"import subprocess; subprocess.run('TORCHELASTIC_ERROR_FILE=x exec python job.py', shell=True)\" &"
        "until [ -e began ]; do sleep 0.02; done",
    ],
    ids=["after-a-launch", "before-a-launch", "not-served"],
)
def test_work_around_a_launch_in_the_background_is_waited_for(lab, script):
    lab.script('mark("began"); await_mark("told"); note("done")')
    job = start(lab, script, "--grace", 0.2)
    wait_for(lambda: "waiting for" in job.stderr or job.process.poll() is not None, "the wait")
    (lab / "told").touch()
    assert (job.wait().status, lab.notes) == (0, ["done"])


def test_a_monitor_that_outlives_the_launches_is_not_waited_for(lab):
    job = start(lab, "while sleep 0.1; do :; done &\ntorchrun --no-python true", "--grace", 0.2).wait()
    assert job.status == 0 and "which the command left running" in job.stderr


@pytest.mark.parametrize("missing", ["site-packages", "bin/python"])
def test_where_rankwarden_cannot_run_as_in_a_container_the_launcher_does(lab, missing):
    with_small_torch(lab)
    script = f"""
        RANKWARDEN_EXEC=${{RANKWARDEN_EXEC//{missing.replace("/", "?")}/gone}}
        python -m torch.distributed.run job.py
        python -c 'from torch.distributed.run import main; main(["job.py"])'
    """
    job = start(lab, script).wait()
    assert (job.status, job.stdout) == (0, "torch's own\n" * 2)
    assert job.stderr.count("left to its own launcher") == 2


def test_a_program_that_calls_the_launcher_keeps_its_handler_for_sigusr2(lab):
    with_small_torch(lab)
    lab.script('mark("up"); await_mark("handled")')
    driver = """
        import pathlib, signal
        from torch.distributed.run import main

        signal.signal(signal.SIGUSR2, lambda *_: pathlib.Path("handled").touch())
        main(["job.py"])
    """
    job = lab.start("--", "python", lab.file("driver.py", driver), command="exec")
    lab.await_marks("up")
    os.kill(job.pid, signal.SIGUSR2)
    assert job.wait().status == 0
