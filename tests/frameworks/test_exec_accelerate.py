"""Real `accelerate launch` under `rankwarden exec`."""

import signal

TRAINS = """
    import os, sys, time
    from pathlib import Path

    import torch
    from accelerate import Accelerator

    assert sys.argv[1:] == ["a$$b" if "STAY" not in os.environ else "a$b"]
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(4):
        if step == 2 and accelerator.is_last_process and os.environ["RANKWARDEN_ATTEMPT"] == "0":
            raise ValueError("bad batch")
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
    print("trained", accelerator.distributed_type.value, accelerator.num_processes, flush=True)
    Path(f"trained{accelerator.process_index}").touch()
    while os.environ.get("STAY"):
        time.sleep(0.05)
"""


def launch(lab, line, **options):
    lab.file("train.py", TRAINS)
    script = lab.file("train.sh", f"export PYTHONPATH=.\naccelerate launch {line} train.py 'a$$b'\necho after $?")
    env = {"HF_HOME": str(lab / "hf"), "HF_HUB_OFFLINE": "1"} | options
    return lab.start("--max-restarts", 1, "--", "bash", script, command="exec", env=env)


def assert_restarted_warm(job, ranks):
    (failure,) = job.result["history"]
    assert (failure["culprit"]["rank"], failure["culprit"]["message"]) == (ranks - 1, "ValueError: bad batch")
    assert [each["start"] for each in job.events("process_started") if each["attempt"] == 1] == ["warm"] * ranks


def test_several_processes_restart_warm_and_stop_in_order(lab):
    job = launch(lab, "--multi_gpu --num_processes 2 --main_process_port 0", STAY="1")
    lab.await_marks("trained0", "trained1")
    assert job.signal(signal.SIGTERM).wait().status == -signal.SIGTERM
    assert (job.stdout, job.result["outcome"]) == ("trained MULTI_CPU 2\n" * 2, "stopped")
    assert_restarted_warm(job, 2)


def test_a_single_process_restarts_warm_and_stays_undistributed(lab):
    job = launch(lab, "--num_processes 1").wait()
    assert (job.status, job.stdout, job.result["name"]) == (0, "trained NO 1\nafter 0\n", "train")
    assert_restarted_warm(job, 1)
