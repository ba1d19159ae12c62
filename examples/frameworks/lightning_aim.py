"""Lightning DDP with DataLoader workers, logging to a remote Aim server, and resuming from its checkpoint."""

import os

import common
import lightning
import torch
from aim.pytorch_lightning import AimLogger
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self, pause):
        super().__init__()
        self.layer = torch.nn.Linear(common.FEATURES, 1)
        self.pause = pause

    def training_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def on_train_batch_end(self, outputs, batch, index):
        if self.trainer.is_global_zero:
            self.logger.log_metrics({"loss": outputs["loss"].item()}, step=self.global_step)
            common.report(self.global_step, outputs["loss"], self.pause)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


if __name__ == "__main__":
    options = common.options(tracker=None)
    last = os.path.join(options.folder, "last.ckpt")
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=options.steps,
        logger=AimLogger(repo=options.tracker, system_tracking_interval=None, capture_terminal_logs=False),
        callbacks=[ModelCheckpoint(options.folder, "last", every_n_train_steps=10, enable_version_counter=False)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = TensorDataset(*map(torch.from_numpy, common.batch(0, size=2**16)))
    loader = DataLoader(data, batch_size=32, num_workers=2)
    trainer.fit(Regression(options.step_time), loader, ckpt_path=last if os.path.exists(last) else None)
