"""What `rankwarden slurm` gets of the allocation, however the batch script asked for it."""

import json
import re
import shutil
from pathlib import Path

from sandbox import WRAPPER

#: Each rank notes what Slurm has given to the step on its node.
WITNESS = """
    seen = {name: value for name, value in os.environ.items() if name.startswith(("SLURM", "SRUN", "CUDA", "MINE"))}
    seen["argv"], seen["world"] = sys.argv[1:], int(os.environ["WORLD_SIZE"])
    step = f"{seen['SLURM_JOB_ID']}.{seen['SLURM_STEP_ID']}"
    seen["step"] = subprocess.getoutput(f"{os.environ['SCONTROL']} show step {step}")
    mark(f"seen-{seen['SLURM_JOB_ID']}-{seen['SLURM_NODEID']}", json.dumps(seen))
"""
#: sbatch's words, then the GPUs and CPUs of each node, and the memory of all in MB.
REQUESTS = [
    ("-N2 --ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=2", [4, 4], [8, 8], 1600),
    ("-N2 --ntasks-per-node=2 --gpus-per-task=fake:1 --gres=nic:1 --mem-per-cpu=300", [2, 2], [2, 2], 1200),
    ("-N2 -n7 --gpus-per-task=1 --mem=500", [4, 3], [4, 3], 1000),
    ("-N2 --gpus=8 --cpus-per-gpu=2 --mem-per-gpu=200", [4, 4], [8, 8], 1600),
    ("-N2 --gpus=7", [4, 3], [1, 1], 200),
    ("-N1 --gpus=2 --ntasks-per-gpu=2", [2], [4], 400),
    ("-N2 --gres=gpu:fake:3 --ntasks-per-node=3 --gpu-bind=single:1", [3, 3], [3, 3], 600),
    ("-N2 --gpus-per-node=2 --ntasks-per-node=2 --gpu-bind=map_gpu:0,1 --hint=nomultithread", [2, 2], [2, 2], 400),
    ("-N1 -n2 --sockets-per-node=2 --gpus-per-socket=1 --mem=300", [2], [2], 300),
    ("-N2 --exclusive --gres=gpu:1 --mem=0", [4, 4], [8, 8], 8192),
    ("-N2 --ntasks-per-node=2 --distribution=cyclic --ntasks-per-core=1 --threads-per-core=1", [0, 0], [2, 2], 400),
]
NEWER_REQUESTS = [("-N2 --ntasks-per-node=3 --tres-per-task=cpu=2,gres/gpu=1 --oom-kill-step=1", [3, 3], [6, 6], 1200)]


def witness(lab):
    lab.env["SCONTROL"] = shutil.which("scontrol")
    return lab.script(WITNESS)


def seen_by(lab, job):
    return [json.loads(path.read_text()) for path in sorted(lab.folder.glob(f"seen-{job}-*"))]


def gpus_of(seen):
    return [len(each["CUDA_VISIBLE_DEVICES"].split(",")) if "CUDA_VISIBLE_DEVICES" in each else 0 for each in seen]


def holdings(lab, job):
    """As in REQUESTS."""
    seen = seen_by(lab, job)
    if not seen:
        return None
    size, unit = re.search(r"TRES=\S*mem=([0-9.]+)([MG]?)", seen[0]["step"]).groups()
    cpus = [int(each["SLURM_CPUS_ON_NODE"]) for each in seen]
    return sorted(gpus_of(seen))[::-1], sorted(cpus)[::-1], float(size) * (1024 if unit == "G" else 1)


def test_the_supervisor_gets_all_that_the_job_holds_on_its_node(lab, boot_each_slurm):
    script, slurm = witness(lab), boot_each_slurm(4)
    is_newer = "--oom-kill-step" in slurm("sbatch --help")
    requests = REQUESTS + NEWER_REQUESTS * is_newer
    # Without a store to start, each job takes a fraction of the time.
    jobs = [slurm.submit(words, WRAPPER, "run --standalone", script) for words, *_ in requests]
    endings = [slurm.await_end(job) for job in jobs]
    got = [(words, *(holdings(lab, job) or ())) for job, (words, *_) in zip(jobs, requests, strict=True)]
    assert [each for each in got if each not in requests] == []
    assert endings == [("COMPLETED", "0:0")] * len(jobs)
    assert [each["SLURM_CPUS_PER_TASK"] for each in seen_by(lab, jobs[0])] == ["2", "2"]
    assert "nic" in seen_by(lab, jobs[1])[0]["step"]
    assert not is_newer or seen_by(lab, jobs[-1])[0]["SLURM_OOM_KILL_STEP"] == "0"


def test_a_heterogeneous_job_is_one_job_on_all_its_components(lab, boot_each_slurm):
    script, slurm = witness(lab), boot_each_slurm(3)
    components = "-N1 --ntasks-per-node=2 --gpus-per-task=1 : -N1 --gres=gpu:3 --cpus-per-task=4 : -N1"
    whole = slurm.submit(components, lab.file("job.sbatch", f"#!/bin/sh\nrankwarden slurm run {script} a : :: b"))
    assert slurm.await_end(whole) == ("COMPLETED", "0:0")
    seen = seen_by(lab, whole)
    assert (gpus_of(seen), [each["SLURM_CPUS_ON_NODE"] for each in seen]) == ([2, 3, 0], ["2", "4", "1"])
    assert [(each["world"], each["argv"]) for each in seen] == [(3, ["a", ":", "::", "b"])] * 3

    for path in lab.folder.glob("seen-*"):
        path.unlink()
    part = slurm.submit(components, WRAPPER, "run --srun-args=--het-group=1", script)
    assert slurm.await_end(part) == ("COMPLETED", "0:0")
    assert gpus_of(seen_by(lab, "*")) == [3]


def test_srun_args_reach_srun_and_win_over_our_own(lab, boot_slurm):
    script, slurm = witness(lab), boot_slurm(2)
    arguments = """--srun-args="-N1 --export=ALL,MINE='a b' --label" --srun-args '--gres=gpu:1 -c 2'"""
    job = slurm.submit("-N2 --ntasks-per-node=4 --gres=gpu:4", WRAPPER, "run", arguments, script)
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    [seen] = seen_by(lab, job)
    assert (seen["MINE"], seen["SLURM_CPUS_ON_NODE"], gpus_of([seen])) == ("a b", "2", [1])
    assert slurm.await_end(slurm.submit(WRAPPER, "run --srun-args=--no-such-option", script))[0] == "FAILED"
    assert "--no-such-option" in (lab / "slurm.out").read_text()


def test_the_gpus_are_found_without_scontrol_and_from_a_login_node(lab, boot_each_slurm):
    script, slurm = witness(lab), boot_each_slurm(1)
    request = "--ntasks-per-node=3 --gpus-per-task=1 -N1"
    Path(lab.file("bin/scontrol", "#!/bin/sh\necho Access denied >&2; exit 1")).chmod(0o755)
    job = slurm.submit(request, f"--wrap='PATH={lab / 'bin'}:$PATH rankwarden slurm run {script}'")
    assert slurm.await_end(job) == ("COMPLETED", "0:0")
    assert gpus_of(seen_by(lab, job)) == [3]
    slurm(f"salloc {request} rankwarden slurm run --nproc-per-node gpu {script}")
    assert [each["world"] for each in seen_by(lab, int(job) + 1)] == [3]
