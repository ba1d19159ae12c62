"""--keep-state, with scripts that know nothing of it."""

import json
import re
import signal

import pytest

from kept_training import LIGHTNING, TRANSFORMERS, check_killed_again_and_again, take_results, training_script


@pytest.mark.parametrize("body", [TRANSFORMERS, LIGHTNING], ids=["Transformers", "Lightning"])
def test_a_killed_trainer_ends_on_the_same_bits(lab, body):
    check_killed_again_and_again(lab, body, "--nproc-per-node=2", "--keep-state")


@pytest.mark.parametrize("body", [TRANSFORMERS, LIGHTNING], ids=["Transformers", "Lightning"])
def test_a_preempted_trainer_with_loader_workers_loses_nothing(lab, body):
    """The interval is so long that only the stop makes it copy."""
    hold = "step == 10 and (HERE / 'hold').exists() and (mark(f'at{RANK}'), await_mark('go'))"
    script, env = training_script(lab, body, on_step=hold), {"WORKERS": "1"}
    flags = "--nproc-per-node=2", "--keep-state", "--state-dir=kept", "--state-interval=1000"
    (lab / "hold").touch()
    job = lab.start(*flags, script, env=env)
    lab.await_marks("at0", "at1")
    job.signal(signal.SIGTERM).await_event("process_signalled", 2)
    (lab / "hold").rename(lab / "go")
    kept = job.wait().result["kept_state"]
    assert (job.result["outcome"], kept["step"], kept["steps_lost"], job.result["cut_short"]) == ("stopped", 10, 0, [])
    take_results(lab)
    assert lab.run(*flags, script, env=env).status == 0
    starts, resumed = take_results(lab)
    assert (starts, list((lab / "kept").glob("step-*"))) == ([10], [])
    assert lab.run(flags[0], script, env=env).status == 0
    assert take_results(lab) == ([0], resumed)


ONE_DEVICE = """
    import torch, lightning, torchmetrics, torchdata.stateful_dataloader
    import os

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.mean = torch.nn.Linear(1, 1), torchmetrics.MeanMetric()

        def on_train_epoch_start(self):
            self.log("mean", self.mean)

        def training_step(self, batch):
            print(self.global_step, batch.tolist(), flush=True)
            if (self.global_step, os.environ["RANKWARDEN_ATTEMPT"]) in ((2, "0"), (6, "1")):
                os._exit(1)
            self.mean.update(batch)
            self.log("precision", float("nan"))
            return self.layer(batch[:, None]).square().mean()

        def configure_optimizers(self):
            # Asking for this makes the first epoch's iterator before the loop begins.
            return torch.optim.SGD(self.parameters(), 0.01 / self.trainer.estimated_stepping_batches)

    class Data(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.loader = {loader}

        def train_dataloader(self):
            return self.loader

        def state_dict(self):
            return self.loader.state_dict() if hasattr(self.loader, "state_dict") else {{}}

        def load_state_dict(self, state):
            self.loader.load_state_dict(state)

    lightning.seed_everything(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet).fit(Model(), Data())
"""


@pytest.mark.parametrize(
    "loader",
    [
        "torch.utils.data.DataLoader(torch.arange(12.0), 3, True, num_workers=1, persistent_workers=True)",
        "torchdata.stateful_dataloader.StatefulDataLoader(torch.arange(12.0), 3, True)",
    ],
    ids=["persistent workers", "a loader that the data module restores"],
)
def test_lightning_on_one_device_sees_each_sample_once_in_an_epoch(lab, loader):
    script = lab.file("job.py", ONE_DEVICE.format(loader=loader))
    job = lab.run("--keep-state", "--state-interval=1", "--max-restarts=2", "--max-backoff=0", script)
    steps = re.findall(r"([0-9]) (\[.*\])", job.stdout)
    assert [int(step) for step, _ in steps] == [0, 1, 2, 2, 3, 4, 5, 6, 6, 7]
    samples = [each for _, batch in dict.fromkeys(steps) for each in json.loads(batch)]
    assert sorted(samples[:12]) == sorted(samples[12:]) == list(range(12))
    assert "was called before the ``update``" not in job.stderr
