"""The Indexed Job of `kubernetes/`, on a real cluster. Starting one is costly, so each test runs several Jobs."""

import os
import shutil

import pytest

from harness import require, require_root
from kept_training import LOOP, take_results, training_script
from pods import IndexedJob, Kubernetes, poll

pytestmark = pytest.mark.timeout(900)
C10D = ("--rdzv-backend=c10d", "--rdzv-endpoint=late-0.late:29400")
HOLD = "(HERE / f'hold{step}').exists() and (mark(f'at{step}.{RANK}'), await_mark(f'go{step}'))"


@pytest.fixture
def cluster(lab):
    require_root()
    if not os.path.exists("/sys/fs/cgroup/memory/tasks"):
        pytest.skip("the Kubernetes sandbox needs cgroup v1, and this machine has only v2")
    require(all(map(shutil.which, ("containerd", "runc", "busybox"))), "containerd, runc and busybox-static")
    cluster = Kubernetes(lab)
    yield cluster
    cluster.close()


def await_marks(lab, *names):
    poll(lambda: all((lab / name).exists() for name in names), f"marks {names}")


def test_either_pod_is_replaced_and_the_training_ends_on_a_calm_runs_bits(lab, cluster):
    script = training_script(lab, LOOP, on_step=HOLD)
    assert lab.run("--nproc-per-node=2", "--state-interval=off", script).status == 0
    calm = take_results(lab)[1]
    for step in (6, 12):
        (lab / f"hold{step}").touch()
    job = IndexedJob(cluster, lab, "train", script, ["--state-interval=1", "--max-restarts=0"])

    await_marks(lab, "at6.0", "at6.1")
    first, second = job.running(0), job.running(1)
    (lab / "hold6").unlink()
    job.evict(second)
    await_marks(lab, "at12.0", "at12.1")
    assert job.running(0) == first
    second = job.running(1)
    (lab / "hold12").unlink()
    job.evict(first)

    assert job.await_end() == "Complete"
    starts, digests = take_results(lab)
    assert (starts, digests) == ([0, 6, 12], calm)
    assert second in [pod["metadata"]["name"] for pod in job.pods]
    assert [each["start"] for each in job.events(second, "process_started")] == ["warm", "warm"]
    assert len(job.events(second, "template_started")) == 1
    assert job.result(first)["outcome"] == "stopped"


def test_late_names_a_failure_and_a_deleted_pod(lab, cluster):
    script = lab.script("note(f\"{RANK} of {os.environ['WORLD_SIZE']}\")", "late.py")
    late = IndexedJob(cluster, lab, "late", script, C10D, with_service=False)
    poll(lambda: all(late.events(late.running(index), "store_awaited") for index in (0, 1)), "lookups to fail")
    late.add_service()

    script = lab.script("RANK or idle(); raise ValueError('bad batch')", "failing.py")
    failing = IndexedJob(cluster, lab, "failing", script)
    # The controller deletes the second pod when the first has failed, and this keeps its status.
    hold = """kubectl patch pod {} --patch '{{"metadata": {{"finalizers": ["test.example/keep"]}}}}'"""
    for pod in poll(lambda: len(pods := failing.pods) == 2 and pods, "the pods"):
        cluster(hold.format(pod["metadata"]["name"]))

    script = lab.script("mark(f'up{ATTEMPT}.{RANK}'); ATTEMPT or idle()", "deleted.py")
    deleted = IndexedJob(cluster, lab, "deleted", script)
    await_marks(lab, "up0.0", "up0.1")
    first = deleted.running(0)
    cluster(f"kubectl delete pod {deleted.running(1)}")

    assert failing.await_end() == "Failed"
    states = [pod["status"]["containerStatuses"][0]["state"]["terminated"] for pod in failing.pods]
    assert [each["exitCode"] for each in states] == [1, 1]
    assert all("culprit: rank 1" in each["message"] and "ValueError: bad batch" in each["message"] for each in states)
    assert all(each["message"].startswith("rankwarden: failing failed") for each in states)
    assert (deleted.await_end(), deleted.result(first)["attempts"]) == ("Complete", 2)
    assert (late.await_end(), sorted(lab.notes)) == ("Complete", ["0 of 2", "1 of 2"])


def test_deleting_the_job_waits_for_no_replacement_and_fits_the_pods_grace(lab, cluster):
    script = lab.script("on_term(lambda: note('saved')); mark(f'calm{RANK}'); idle()", "calm.py")
    # With this grace, a pod that waited for anything would outlast the test.
    calm = IndexedJob(cluster, lab, "calm", script, grace=3600)
    script = lab.script("signal.signal(signal.SIGTERM, signal.SIG_IGN); mark(f'deaf{RANK}'); idle()", "deaf.py")
    deaf = IndexedJob(cluster, lab, "deaf", script, grace=8)
    await_marks(lab, "calm0", "calm1", "deaf0", "deaf1")
    address = calm.pods[0]["status"]["podIP"]
    assert cluster(f"busybox wget -qO- http://{address}:8080/healthz") == "ok"

    for job, cut_short in ((calm, 0), (deaf, 1)):
        pods = [job.running(index) for index in (0, 1)]
        job.delete()
        results = [job.result(pod) for pod in pods]
        assert [(each["outcome"], len(each["cut_short"])) for each in results] == [("stopped", cut_short)] * 2
    assert lab.notes == ["saved", "saved"]
