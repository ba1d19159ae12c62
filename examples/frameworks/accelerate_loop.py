"""A plain training loop under Accelerate. It resumes from its checkpoint."""

from pathlib import Path

import common
import torch
from accelerate import Accelerator

options, accelerator = common.options(), Accelerator(cpu=True)
checkpoint = Path(options.folder, "accelerate.pt")
model, first = torch.nn.Linear(common.FEATURES, 1), 0
if checkpoint.exists():
    weights, first = torch.load(checkpoint)
    model.load_state_dict(weights)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))

for step in range(first + 1, options.steps + 1):
    inputs, targets = map(torch.from_numpy, common.batch([step, accelerator.process_index]))
    optimizer.zero_grad()
    accelerator.backward(loss := torch.nn.functional.mse_loss(model(inputs), targets))
    optimizer.step()
    if accelerator.is_main_process:
        if step % 10 == 0:
            torch.save((accelerator.unwrap_model(model).state_dict(), step), checkpoint.with_suffix(".draft"))
            checkpoint.with_suffix(".draft").replace(checkpoint)
        common.report(step, loss.item(), options.step_time)
accelerator.end_training()
