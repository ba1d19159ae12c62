"""As `ddp.py`, with Lightning's Trainer."""

import os
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def on_train_batch_end(self, outputs, batch, index):
        if self.global_step == 1:
            assert self.global_rank == lightning.pytorch.utilities.rank_zero_only.rank == int(os.environ["RANK"])
            os.write(1, f"first step {os.getpid()} {time.monotonic()}\n".encode())
        time.sleep(0.01)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=int(os.environ["WORLD_SIZE"]), max_epochs=-1, **quiet
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4096, 64), batch_size=32))
