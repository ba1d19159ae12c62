"""The step that is shown is the trainer's own, with no kept state."""

import json

import pytest

TRANSFORMERS = """
    import torch, transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class Crash(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            assert ATTEMPT or state.global_step < 7

    settings = transformers.TrainingArguments(
        "out", max_steps=12, save_steps=5, gradient_accumulation_steps=3, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(Model(1, 1), settings, train_dataset=[{"x": [1.0]}] * 999, callbacks=[Crash()])
    trainer.train(resume_from_checkpoint=bool(ATTEMPT))
"""
LIGHTNING = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            assert ATTEMPT or self.global_step < 7
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    saver = lightning.pytorch.callbacks.ModelCheckpoint("out", "saved", every_n_train_steps=5)
    lightning.Trainer(max_steps=12, accumulate_grad_batches=3, callbacks=[saver], logger=False, accelerator="cpu").fit(
        Model(), torch.utils.data.DataLoader(torch.ones(999, 1)), ckpt_path="out/saved.ckpt" if ATTEMPT else None
    )
"""


@pytest.mark.parametrize("body", [TRANSFORMERS, LIGHTNING], ids=["Transformers", "Lightning"])
def test_the_steps_go_on_from_the_trainers_checkpoint(lab, body):
    job = lab.run("--max-restarts=1", lab.script(body))
    attempts = json.loads(lab.rankwarden("report", "--json", job.run_dir).stdout)["attempts"]
    assert (job.status, [(each["start_step"], each["last_step"]) for each in attempts]) == (0, [(0, 7), (5, 12)])
    assert job.events("process_started")[-1]["start"] == "warm" and not job.events("warm_start_differs")
