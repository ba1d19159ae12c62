"""Each rank's figures in `status`, the metrics and the report."""

import itertools
import json
import re
import shutil
import signal
import sys
import urllib.request
from statistics import median

import psutil
from lock_step import LOCK_STEP, samples_of
from prometheus_client.parser import text_string_to_metric_families

from harness import ROOT, descendants, role, wait_for
from rankwarden.report.health import read_health
from rankwarden.runs.folder import RunFolder

MIB = 2**20


def report(lab, job):
    return json.loads(lab.rankwarden("report", "--json", job.run_dir, check=True).stdout)


def await_sample(job, rank, condition):
    return wait_for(lambda: [each for each in samples_of(job, rank) if condition(each)], "a sample", pause=0.1)[0]


def test_a_straggler_is_shown_everywhere_and_recovers(lab):
    script = lab.script(f"""{LOCK_STEP}
        while True:
            step(0.2 if RANK == 1 and not (HERE / "mended").exists() else 0.02)
    """)
    job = lab.start("--nproc-per-node=2", "--metrics-port=0", script)
    found = job.await_event("straggler")
    assert (found["rank"], found["host"]) == (1, job.events("job_started")[0]["host"])
    await_sample(job, 0, lambda each: each.time >= found["time"])

    fast, slow = json.loads(lab.rankwarden("status", "--json").stdout)["processes"]
    assert (fast["straggler"], slow["straggler"]) == (False, True)
    assert fast["health"]["waited"] > 0.5 > slow["health"]["waited"] and 0 < slow["health"]["rate"] < 6
    assert re.search(r"RATE +WAITED.*\n.*\d/s +\d\d+%.*\n.*straggler", lab.rankwarden("status").stdout)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{job.await_event('metrics_served')['port']}/metrics") as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    seen = {(each.name, each.labels.get("rank")): each.value for family in families for each in family.samples}
    assert (seen["rankwarden_rank_straggler", "0"], seen["rankwarden_rank_straggler", "1"]) == (0, 1)
    assert seen["rankwarden_rank_waiting_ratio", "0"] > 0.5 and seen["rankwarden_rank_memory_bytes", "1"] > MIB
    assert ("rankwarden_rank_gpu_busy_ratio", "0") not in seen

    (lab / "mended").touch()
    assert job.await_event("straggler_recovered")["rank"] == 1
    job.signal(signal.SIGTERM).wait()
    assert len(job.events("straggler")) == 1 and found["message"] in job.stderr
    assert re.search(r"WAITED(.|\n)*is a straggler.*caught up after", lab.rankwarden("report").stdout)
    times = [each["time"] for each in report(lab, job)["health"][0]["samples"]]
    assert median(after - before for before, after in itertools.pairwise(times[-4:])) <= 10


def test_forked_workers_add_their_cpu_and_only_their_own_memory(lab):
    script = lab.script("""
        shared = bytearray(b"x") * 100 * 2**20
        for worker in range(3):
            if os.fork() == 0:
                if worker == 0:
                    shared[: 40 * 2**20 : 4096] = bytes(10240)
                    mark("written")
                    await_mark("spin")
                    while time.process_time() < 0.6:
                        pass
                idle()
        idle()
    """)
    job = lab.start(script)
    lab.await_marks("written")
    calm = await_sample(job, 0, lambda each: each.memory > 145 * MIB)
    assert calm.memory < 190 * MIB
    (lab / "spin").touch()

    def cpu_seconds():
        lines = [each for each in read_health(RunFolder(job.run_dir).health) if each.time > calm.time]
        return sum(each.seconds * each.samples["default"][0].cpu / 100 for each in lines)

    wait_for(lambda: cpu_seconds() > 0.4, pause=0.1)
    assert re.search(r"IN ALL *\n.* MiB +1[4-8]\d MiB", lab.rankwarden("status").stdout)
    job.signal(signal.SIGTERM).wait()


def test_steps_go_on_after_a_resume_and_the_samples_outlast_a_sigkill(lab):
    script = lab.script("""
        import rankwarden
        for step in range(1 + 100 * ATTEMPT, 131 + 100 * ATTEMPT):
            rankwarden.heartbeat(step=step)
        idle() if ATTEMPT else sys.exit(1)
    """)
    job = lab.start("--max-restarts=1", script)
    await_sample(job, 0, lambda each: each.step == 230)
    psutil.Process(job.supervisor_pid).suspend()
    job.signal_every_process(signal.SIGKILL)
    wait_for(lambda: not descendants())
    seen = report(lab, job)
    assert [(each["start_step"], each["last_step"]) for each in seen["attempts"]] == [(0, 130), (100, 230)]
    (rank,) = seen["health"]
    last = rank["samples"][-1]
    assert (rank["rank"], rank["role"], rank["node"], last["attempt"], last["gpu"]) == (0, "default", 0, 1, None)
    assert last["memory"] > MIB and last["cpu"] >= 0 and last["time"] > seen["started"]


def test_the_shortest_job_lists_its_ranks_and_an_old_one_has_none(lab):
    job = lab.run("--nproc-per-node=2", "--no-python", "true")
    assert [(each["rank"], bool(each["samples"])) for each in report(lab, job)["health"]] == [(0, True), (1, True)]
    job.run_dir = shutil.copytree(ROOT / "tests/fixtures/v1", lab / "old")
    assert report(lab, job)["health"] == []


NVML = """
    import os, pathlib, time
    from types import SimpleNamespace as Answer

    HERE = pathlib.Path(__file__).parent.parent
    class NVMLError(Exception): pass
    NVMLError_NoPermission = NVMLError
    nvmlInit = nvmlShutdown = lambda: None
    nvmlDeviceGetCount = lambda: 2
    nvmlDeviceGetHandleByIndex = nvmlDeviceGetHandleByUUID = int
    nvmlDeviceGetUUID = str
    nvmlDeviceGetPciInfo = lambda gpu: Answer(domain=0, bus=gpu, device=0)

    def nvmlDeviceGetUtilizationRates(gpu):
        if (HERE / "hang").exists():
            time.sleep(1000)
        return Answer(gpu=(90, 40)[gpu])

    def nvmlDeviceGetComputeRunningProcesses(gpu):
        pids = [int((HERE / f"pid{rank}").read_text()) for rank in range(2)]
        stray = [Answer(pid=pids[1], usedGpuMemory=2**20)] * (gpu == 0)
        return [Answer(pid=pids[gpu], usedGpuMemory=(gpu + 1) * 2**30), *stray]
"""


def test_each_rank_has_its_own_gpu_and_a_driver_that_hangs_stops_nothing(lab):
    lab.file("driver/pynvml.py", NVML)
    lab.file("jax.py", "")
    script = lab.script("import jax; mark(f'pid{RANK}', os.getpid()); await_mark('end')")
    job = lab.start("--nproc-per-node=2", script, env={"PYTHONPATH": str(lab / "driver")})
    first, second = (await_sample(job, rank, lambda each: each.gpu) for rank in range(2))
    assert (first.gpu, first.gpu_memory, second.gpu, second.gpu_memory) == (90, 2**30, 40, 2**31 + MIB)
    assert re.search(r"GPU +GPU MEMORY *\n.* 90% +1,024 MiB", lab.rankwarden("status").stdout)
    (lab / "hang").touch()
    assert await_sample(job, 0, lambda each: each.time > first.time and each.gpu is None).memory
    (lab / "end").touch()
    assert (job.wait().status, job.events("internal_error")) == (0, [])


def test_pages_of_a_file_are_memory_but_are_not_allocated(lab):
    script = lab.script("""
        import mmap, rankwarden
        with open(sys.executable, "rb") as file:
            maps = [mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) for _ in range(1 + 2**26 // file.seek(0, 2))]
        for each in maps:
            each[::4096]
        shared = mmap.mmap(-1, 2**25)
        shared[::4096] = bytes(2**13)
        rankwarden.heartbeat()
        idle()
    """)
    job = lab.start(script)
    sample = await_sample(job, 0, lambda each: each.step)
    assert 32 * MIB < sample.allocated < sample.memory - 60 * MIB
    job.signal(signal.SIGTERM).wait()


def test_samples_go_on_after_a_pause_between_a_launchers_programs(lab):
    lab.file("train.py", "import rankwarden, time; rankwarden.heartbeat(step=7); time.sleep(1000)")
    lab.file("prepare.py", "import rankwarden, sys; rankwarden.ready(); sys.exit(0)")
    # The pause outlasts the gap between two of the first samples.
    programs = f"export PMI_RANK=0; {sys.executable} prepare.py; sleep 2.5; {sys.executable} train.py"
    job = lab.start("--framework=horovod", "--no-python", "sh", "-c", programs)
    await_sample(job, 0, lambda each: each.step == 7)
    job.signal(signal.SIGTERM).wait()


def test_steps_are_lost_only_in_the_role_that_tells_its_step(lab):
    actor = """
        import rankwarden
        for _ in range(5000):
            rankwarden.heartbeat()
        sys.modules["_rankwarden_probe.progress"].report()
        mark(f"acted{ATTEMPT}")
    """
    learner = """
        import rankwarden
        for step in range(1 + 10 * ATTEMPT, 14 + 10 * ATTEMPT):
            rankwarden.heartbeat(step=step)
        await_mark(f"acted{ATTEMPT}")
        sys.exit(not ATTEMPT)
    """
    seen = report(lab, lab.up(role("actor", actor), role("learner", learner), max_restarts=1).wait())
    assert [(each["start_step"], each["last_step"]) for each in seen["attempts"]] == [(0, 13), (10, 23)]
    assert seen["steps_lost"] == 3
