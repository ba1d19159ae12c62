"""As `ddp.py`, with the Trainer of Transformers, `datasets` and a tiny GPT-2 made from scratch."""

import os
import time

import datasets
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Report(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            os.write(1, f"first step {os.getpid()} {time.monotonic()}\n".encode())
        time.sleep(0.01)


model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=1))
rows = torch.randint(64, (512, 16)).tolist()
data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
arguments = TrainingArguments(
    "out", max_steps=10**6, use_cpu=True, ddp_backend="gloo", report_to=[], save_strategy="no", disable_tqdm=True
)
Trainer(model, arguments, train_dataset=data, callbacks=[Report()]).train()
