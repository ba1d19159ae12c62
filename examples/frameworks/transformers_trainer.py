"""Transformers' Trainer on a tiny language model. It resumes from its latest checkpoint."""

import common
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback
from transformers.trainer_utils import get_last_checkpoint


class Report(TrainerCallback):
    def on_log(self, arguments, state, control, logs, **_):
        if "loss" in logs and state.is_world_process_zero:
            common.report(state.global_step, logs["loss"], options.step_time)


options = common.options()
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2))
counting = [dict.fromkeys(("input_ids", "labels"), (torch.arange(8) + start) % 16) for start in range(512)]
arguments = TrainingArguments(
    options.folder,
    max_steps=options.steps,
    learning_rate=0.02,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_steps=10,
    save_total_limit=2,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=counting, callbacks=[Report()])
trainer.remove_callback(PrinterCallback)
trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
