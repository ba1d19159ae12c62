"""Under a real Slurm, booted for each test by `slurm-sandbox`, with each of its process trackers."""

import functools
import json
import re

import pytest

from harness import ROOT, role
from sandbox import WRAPPER

LIFE = """
    LIFE = "%s.%s" % (os.environ.get("SLURM_ARRAY_TASK_ID", "job"), os.environ.get("SLURM_RESTART_COUNT", 0))
"""
SINK = (
    LIFE
    + """
    import socket
    server = socket.create_server(("", int(sys.argv[1])))
    records = []
    try:
        while True:
            records += server.accept()[0].makefile().read().split()
    except KeyboardInterrupt:
        mark(f"records-{LIFE}", " ".join(sorted(records)))
"""
)
TRAINER = (
    LIFE
    + """
    import socket
    def save():
        # Slurm may send SIGTERM twice, in addition to the supervisor's.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(0.3 * RANK)
        with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as sink:
            sink.sendall(b"saved%d" % RANK)
            sink.shutdown(socket.SHUT_WR)
            sink.recv(1)
        if os.environ.get("STUBBORN"):
            idle()
    on_term(save)
    print("life", LIFE)
    mark(f"up-{LIFE}-{RANK}")
    await_mark("done")
"""
)


@pytest.fixture(params=["linuxproc", "pgid"])
def boot(request, boot_slurm):
    return functools.partial(boot_slurm, proctrack=request.param)


def with_a_sink(lab, **settings):
    keys = {"kind": "sink", "on": "first", "shield": True, "stop_signal": "INT", "ready": {"tcp": "${port.log}"}}
    sink = role(
        "sink",
        "    signal.signal(signal.SIGINT, signal.default_int_handler)\n" + SINK,
        command="python sink.py ${port.log}",
        **keys,
    )
    return lab.job_file(
        sink, role("trainer", TRAINER, command="python trainer.py ${master_addr} ${port.log}"), **settings
    )


def results(lab):
    found = [json.loads(path.read_text()) for path in lab.folder.glob("state/rankwarden/jobs/*/result.json")]
    return sorted(found, key=lambda result: result["finished"])


def test_srun_needs_no_flags_and_a_two_node_training_survives_a_crash(lab, boot):
    script = f"{ROOT}/examples/ddp_train.py --checkpoint model.pt --steps 60 --crash-at 30 --workers 1"
    output = boot()(f"srun -N2 rankwarden run --run-dir run --nproc-per-node 2 --max-restarts 1 {script}")
    losses = [float(loss) for loss in re.findall(r"loss ([0-9.]+)", output)]
    assert "resumed from step 20" in output and losses[-1] < losses[0] / 2
    for folder in ("run", "run/node-1"):
        culprit = json.loads((lab / folder / "result.json").read_text())["history"][0]["culprit"]
        assert (culprit["rank"], culprit["node"], culprit["host"]) == (3, 1, "node2")


def test_ranks_follow_node_ids_a_spare_stands_in_and_the_culprits_code_reaches_slurm(lab, boot):
    script = lab.script("""
        note(f"{ATTEMPT} {RANK} {os.uname().nodename}")
        mark(f"up{ATTEMPT}.{RANK}", os.getppid())
        await_mark(*(f"up{ATTEMPT}.{rank}" for rank in range(3)))
        if ATTEMPT == 1 and RANK == 2:
            sys.exit(7)
        idle()
    """)
    slurm = boot(4)
    job = slurm.submit("-N4", WRAPPER, "run --nnodes 3 --max-restarts 1 --node-timeout 5", script)
    supervisor = lab.await_marks("up0.0", "up0.1", "up0.2")[1]
    slurm(f"kill -KILL {supervisor}")
    assert slurm.await_end(job) == ("FAILED", "7:0")
    assert sorted(lab.notes) == ["0 0 node1", "0 1 node2", "0 2 node3", "1 0 node1", "1 1 node4", "1 2 node3"]


def test_the_warning_saves_and_requeues_once_up_to_the_limit(lab, boot):
    slurm = boot()
    job = slurm.submit("-N2", WRAPPER, "up --run-dir run", with_a_sink(lab, max_requeues=1))
    for life in (0, 1):
        lab.await_marks(f"up-job.{life}-0", f"up-job.{life}-1")
        slurm(f"scancel --batch --signal=USR1 {job}")
        assert lab.await_marks(f"records-job.{life}") == ["saved0 saved1"]
    assert slurm.await_end(job) == ("FAILED", "138:0")
    assert slurm.field(job, "Restarts") == "1"
    kept = [json.loads(path.read_text())["outcome"] for path in (lab / "run").rglob("result.json")]
    assert kept == ["preempted"] * 4
    output = (lab / "slurm.out").read_text()
    assert all(text in output for text in ("life job.0", "life job.1", "--max-requeues is 1"))


def test_the_warning_requeues_one_task_of_an_array(lab, boot):
    slurm = boot()
    job = slurm.submit("-N2 --array=0-1", WRAPPER, "up", with_a_sink(lab))
    lab.await_marks(*(f"up-{task}.0-{rank}" for task in (0, 1) for rank in (0, 1)))
    slurm(f"scancel --batch --signal=USR1 {job}_1")
    assert lab.await_marks("records-1.0") == ["saved0 saved1"]
    lab.await_marks("up-1.1-0", "up-1.1-1")
    (lab / "done").touch()
    assert [slurm.await_end(f"{job}_{task}") for task in (0, 1)] == [("COMPLETED", "0:0")] * 2
    assert [slurm.field(f"{job}_{task}", "Restarts") for task in (0, 1)] == ["0", "1"]


def test_a_preempted_job_saves_and_comes_back(lab, boot):
    slurm = boot()
    job = slurm.submit("-N2 --exclusive", WRAPPER, "up", with_a_sink(lab))
    lab.await_marks("up-job.0-0", "up-job.0-1")
    slurm.submit("-N2 --exclusive --partition=urgent --open-mode=append --wrap=true")
    assert lab.await_marks("records-job.0") == ["saved0 saved1"]
    (lab / "done").touch()
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert slurm.field(job, "Restarts") == "1"


def test_a_cancel_fits_the_stages_into_killwait_and_never_requeues(lab, boot):
    lab.env["STUBBORN"] = "1"
    slurm = boot()
    job = slurm.submit("-N2", WRAPPER, "up", with_a_sink(lab, grace="10 min"))
    lab.await_marks("up-job.0-0", "up-job.0-1")
    slurm(f"scancel --batch --signal=USR1 {job}; scancel {job}")
    assert slurm.await_end(job)[0] == "CANCELLED"
    assert (lab / "records-job.0").read_text() == "saved0 saved1"
    assert [len(result["cut_short"]) for result in results(lab)] == [1, 1]
    assert slurm.field(job, "Restarts") == "0"
