"""The GPU's memory, and what NVML says of the GPU."""

import json
import signal

import pytest
from lock_step import samples_of

from harness import role, wait_for
from rankwarden.system import devices


def test_running_out_of_memory_is_blamed_with_advice(lab):
    script = lab.torch_script("""
        RANK == 0 and idle()
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
    """)
    job = lab.run("--nproc-per-node=2", script)
    assert (job.status, job.culprit["rank"], job.culprit["cause"]) == (1, 1, "exception")
    assert "CUDA out of memory" in job.culprit["message"]
    assert "the GPU is out of memory" in job.culprit["advice"]


def test_the_memory_of_a_killed_rank_is_free_for_the_next_attempt(lab):
    script = lab.torch_script("""
        free = torch.cuda.mem_get_info()[0]
        note(free)
        held = torch.zeros(free * 2 // 3, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        if ATTEMPT == 0:
            # A fork has the driver's files open too, and the memory stays taken for as long as it lives.
            if os.fork() == 0:
                os.setsid()
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                mark("forked")
                idle()
            await_mark("forked")
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = lab.run("--max-restarts=1", "--grace=2", script)
    assert (job.status, job.result["history"][0]["culprit"]["cause"]) == (0, "signal")
    before, after = map(int, lab.notes)
    assert after > 0.9 * before


def the_gpu(lab):
    (gpu,) = devices.visible_gpus(devices.installed_gpus(), lab.env["CUDA_VISIBLE_DEVICES"])
    return gpu


@pytest.mark.parametrize(("kind", "by_uuid"), [("gpu", False), ("auto", True)])
def test_nvml_counts_the_gpus_that_cuda_shows(lab, kind, by_uuid):
    script = lab.torch_script("""
        torch.cuda.init()
        print(json.dumps([int(os.environ["WORLD_SIZE"]), torch.cuda.device_count()]))
    """)
    job = lab.run(
        f"--nproc-per-node={kind}", script, env={"CUDA_VISIBLE_DEVICES": the_gpu(lab).uuid} if by_uuid else {}
    )
    assert (job.status, json.loads(job.stdout)) == (0, [1, 1])


def test_the_preflight_passes_before_each_attempt_and_fails_for_too_few_gpus(lab):
    code = "import torch; torch.ones(1, device='cuda'); ATTEMPT or os.kill(os.getpid(), signal.SIGKILL)"
    job = lab.up(role("rank", code), preflight={"gpus": 1}, max_restarts=1).wait()
    assert (job.status, job.result["attempts"]) == (0, 2)
    job = lab.up(role("rank", code), preflight={"gpus": 2}).wait()
    assert (job.status, job.culprit["cause"]) == (1, "preflight")
    assert "shows 1 GPUs to this job, and it needs 2" in job.stderr


def test_the_preflight_fails_for_a_gpu_that_another_program_uses(lab):
    other = lab.start(lab.torch_script("held = torch.ones(1, device='cuda'); mark('up'); idle()"))
    lab.await_marks("up")
    is_listed = bool(devices.users_of(the_gpu(lab)))
    job = lab.up(role("rank", ""), preflight={"gpus": 1}).wait()
    other.signal(signal.SIGTERM).wait()
    if not is_listed:
        pytest.skip("the driver does not list this GPU's processes here, as in some containers")
    assert (job.status, job.culprit["cause"]) == (1, "preflight")
    assert "GPU 0 is in use by pid" in job.stderr


def test_a_ranks_health_has_its_gpus_use_and_its_memory_there(lab):
    script = lab.torch_script("""
        held, matrix = torch.zeros(2**30, dtype=torch.uint8, device="cuda"), torch.ones(4096, 4096, device="cuda")
        while True:
            (matrix @ matrix).sum().item()
    """)
    job = lab.start(script)
    busy = wait_for(lambda: [each for each in samples_of(job, 0) if (each.gpu or 0) > 30], pause=0.1)
    job.signal(signal.SIGTERM).wait()
    assert 2**30 < busy[0].gpu_memory < 4 * 2**30
