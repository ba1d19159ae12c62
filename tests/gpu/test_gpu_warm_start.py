"""CUDA works in a fork of the template as it does in a fresh Python."""

import json

import pytest

TRAINING = """
import json, os, sys
{first}
import torch
{also}

torch.manual_seed(0)
model = torch.nn.Linear(64, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(32, 64, device="cuda")).square().mean().backward()
    optimizer.step()
print(json.dumps(model.weight.tolist()))
sys.exit(int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]))
"""


def starts(job):
    return [entry["start"] for entry in job.events("process_started")]


@pytest.mark.parametrize(
    ("first", "also", "first_start"),
    [("", "", "warm"), ("pass", "", "cold"), ("", "import torch.utils.cpp_extension", "warm")],
    ids=["leading imports", "learnt imports", "an import that may initialize CUDA"],
)
def test_a_first_run_a_restart_and_a_second_run_train_as_a_cold_one_does(lab, first, also, first_start):
    script = lab.file("job.py", TRAINING.format(first=first, also=also))
    first_run, second_run = (lab.run("--max-restarts=1", script) for _ in range(2))
    cold = lab.run("--start=cold", script)
    assert (first_run.status, second_run.status, cold.status) == (0, 0, 0)
    assert len(json.loads(cold.stdout)[0]) == 64
    assert first_run.stdout == second_run.stdout == cold.stdout * 2
    assert (starts(first_run), starts(second_run)) == ([first_start, "warm"], ["warm", "warm"])


def test_warm_ranks_draw_different_numbers_on_the_gpu(lab):
    job = lab.run(
        "--nproc-per-node=2", lab.file("job.py", "import torch\nprint(torch.rand(4, device='cuda').tolist())")
    )
    assert (job.status, starts(job), len(set(job.stdout.splitlines()))) == (0, ["warm"] * 2, 2)


def test_a_warm_rank_can_still_choose_its_devices(lab):
    script = "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = ''\nprint(torch.cuda.is_available())"
    job = lab.run(lab.file("job.py", script))
    assert (job.stdout, starts(job)) == ("False\n", ["warm"])


def test_a_killed_pool_worker_is_replaced_while_batches_are_pinned(lab):
    script = lab.torch_script("""
        def on_item(index):
            if index == 21 and not (HERE / "died").exists():
                mark("died")
                os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            torch.cuda.init()
            dataset = torch.utils.data.Subset(Numbers(), range(64))
            batches = list(torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=2, pin_memory=True))
            print(all(batch.is_pinned() for batch in batches), torch.cat(batches).tolist() == list(range(64)))
    """)
    job = lab.run("--loader-start=pool", script)
    assert (job.status, job.stdout, len(job.events("worker_replaced"))) == (0, "True True\n", 1)
