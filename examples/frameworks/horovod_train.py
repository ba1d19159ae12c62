"""Horovod with torch. Rank 0 leaves early if it is given --leave-at."""

import os

import common
import horovod.torch as hvd
import torch

options = common.options(**{"leave-at": os.environ.get("EXAMPLE_LEAVE_AT", 0)})
hvd.init()
torch.set_num_threads(1)
model = torch.nn.Linear(common.FEATURES, 1)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.05), model.named_parameters())

try:
    for step in range(1, options.steps + 1):
        if hvd.rank() == 0 and step == int(options.leave_at):
            break
        inputs, targets = map(torch.from_numpy, common.batch([step, hvd.rank()]))
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
        if hvd.rank() == 0:
            common.report(step, loss.item(), options.step_time)
finally:
    torch.save(model.state_dict(), os.path.join(options.folder, f"horovod-{hvd.rank()}.pt"))
