"""Training scripts that note a digest of their final weights, and that kill themselves at chosen moments."""

import json
import textwrap

from harness import PRELUDE

#: `KILLS` in the environment has one entry for each attempt: the rank, the step, and where in that step.
KILLS = """
    import hashlib, random, threading

    KILL = (json.loads(os.environ.get("KILLS", "[]")) + [None] * 99)[ATTEMPT]
    ATTEMPT += int(os.environ.get("SLURM_RESTART_COUNT", 0))

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def reach(step, where):
        if not KILL or KILL[:2] != [RANK, step]:
            return
        if KILL[2] == where:
            die()
        if (KILL[2], where) == ("copy", "commit"):
            copy, calls = torch.Tensor.copy_, iter(range(3))
            torch.Tensor.copy_ = lambda *given: die() if next(calls, None) is None else copy(*given)
        if isinstance(KILL[2], float) and where == "step":
            threading.Timer(KILL[2], die).start()

    def finish(*tensors):
        parts = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
        data = b"".join(bytes(each.detach().contiguous().view(-1).view(torch.uint8).tolist()) for each in parts)
        note(f"end {RANK} {hashlib.sha256(data).hexdigest()}")
"""

LOOP = """
    import numpy, rankwarden
    import torch.distributed as dist
    from torchdata.stateful_dataloader import StatefulDataLoader

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Dropout(0.3), torch.nn.Linear(9, 1))
    if os.environ.get("SHARD"):
        torch.distributed.fsdp.fully_shard(model)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model.insert(1, torch.nn.BatchNorm1d(9)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 17])
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=not os.environ.get("SHARD"))
    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(RANK)
    loader = StatefulDataLoader(torch.randn(28, 7), batch_size=4, shuffle=True)
    state = rankwarden.keep_state(model=model, optimizer=optimizer, schedule=schedule, scaler=scaler, loader=loader)
    note(f"start {ATTEMPT} {RANK} {state.step}")
    while state.step < STEPS:
        for batch in loader:
            reach(state.step, "step")
            optimizer.zero_grad()
            scaler.scale(model(batch * (random.random() + numpy.random.rand())).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            reach(state.step, "commit")
            state.commit()
            on_step(state.step)
            if state.step == STEPS:
                break
    dist.barrier()
    finish(*model.state_dict().values())
"""

TRANSFORMERS = """
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Dropout(0.3), torch.nn.Linear(9, 1))

        def forward(self, x):
            return {"loss": self.layers(x).square().mean()}

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            state.an_attribute_of_our_own = 1
            note(f"start {ATTEMPT} {RANK} {state.global_step}")

        def on_substep_end(self, args, state, control, **_):
            reach(state.global_step, "step")

        def on_step_end(self, args, state, control, **_):
            reach(state.global_step - 1, "commit")
            on_step(state.global_step)

    def collate(rows):
        return {"x": torch.stack(rows) * torch.rand(1)}

    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        "out", max_steps=STEPS, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True,
        learning_rate=0.01, warmup_steps=3, save_strategy="no", report_to=[], disable_tqdm=True,
        remove_unused_columns=False, dataloader_num_workers=int(os.environ.get("WORKERS", 0)), ddp_backend="gloo",
    )
    trainer = transformers.Trainer(Model(), arguments, collate, list(torch.randn(52, 7)), callbacks=[Watch()])
    trainer.train()
    finish(*trainer.model.parameters())
"""

LIGHTNING = """
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Dropout(0.3), torch.nn.Linear(9, 1))
            self.seen = 0

        def training_step(self, batch):
            if not hasattr(self, "has_started"):
                self.has_started = note(f"start {ATTEMPT} {RANK} {self.global_step}")
            reach(self.global_step, "step")
            self.seen += 1
            return self.layers(batch).square().mean() / self.seen

        def validation_step(self, batch):
            self.log("loss", self.layers(batch).square().mean(), sync_dist=True)

        def on_train_batch_end(self, *_):
            reach(self.global_step - 1, "commit")
            on_step(self.global_step)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = self.seen

        def on_load_checkpoint(self, checkpoint):
            self.seen = checkpoint["seen"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class Exporter(lightning.Callback):
        def on_save_checkpoint(self, *_):
            os._exit(7)

    def collate(rows):
        return torch.stack(rows) * torch.rand(1)

    lightning.seed_everything(0)
    world, workers = int(os.environ["WORLD_SIZE"]), int(os.environ.get("WORKERS", 0))
    data = torch.utils.data.DataLoader(torch.randn(26 * world, 7), 2, True, collate_fn=collate, num_workers=workers)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=world, max_steps=STEPS, accumulate_grad_batches=2, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        callbacks=[lightning.pytorch.callbacks.WeightAveraging(), Exporter()],
    )
    trainer.fit(model := Model(), data, torch.utils.data.DataLoader(torch.randn(4, 7)))
    finish(*model.parameters())
"""

IMPORTS = {
    LOOP: "import torch, torch._dynamo, torch.distributed.fsdp, torchdata.stateful_dataloader",
    TRANSFORMERS: "import torch, transformers, transformers.trainer",
    LIGHTNING: "import torch, lightning",
}


def training_script(lab, body, steps=24, on_step="pass"):
    """Its imports come first, so that it is warm from its first launch."""
    # A node with one rank would otherwise use more threads, which add in another order.
    lab.env["OMP_NUM_THREADS"] = "1"
    settings = f"STEPS = {steps}\n\ndef on_step(step):\n    {on_step}\n"
    return lab.file(
        "job.py", "\n".join([IMPORTS[body], PRELUDE, textwrap.dedent(KILLS), settings, textwrap.dedent(body)])
    )


def take_results(lab):
    """The step at which each attempt started, and each rank's digest. It clears the notes."""
    notes = [line.split() for line in lab.notes]
    (lab / "notes").unlink()
    starts = {}
    for _, attempt, _, step in (each for each in notes if each[0] == "start"):
        assert starts.setdefault(int(attempt), int(step)) == int(step), "the ranks resumed from different steps"
    return list(starts.values()), {int(each[1]): each[2] for each in notes if each[0] == "end"}


def check_killed_again_and_again(lab, body, *flags):
    # An epoch has 7 steps in every script, so these fall at its start, in its middle and at its end.
    kills = [[0, 3, "step"], [1, 7, "step"], [1, 9, "copy"], [0, 13, "commit"], [1, 15, 0.004]]
    script = training_script(lab, body)
    assert lab.run(*flags, "--state-interval=off", script).status == 0
    _, calm = take_results(lab)
    every_step = "--state-interval=1", "--max-restarts=9", "--max-backoff=0"
    job = lab.run(*flags, *every_step, script, env={"KILLS": json.dumps(kills)})
    starts, digests = take_results(lab)
    assert (job.status, digests, len(starts), job.result["kept_state"]["resumes"]) == (0, calm, 6, 5), starts
    assert all(step - 1 <= start <= step for (_, step, _), start in zip(kills[:4], starts[1:], strict=False)), starts
