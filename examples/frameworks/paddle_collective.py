"""PaddlePaddle's collective mode."""

import common
import paddle

options = common.options()
paddle.distributed.init_parallel_env()
rank = paddle.distributed.get_rank()
model = paddle.DataParallel(paddle.nn.Linear(common.FEATURES, 1))
optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())

for step in range(1, options.steps + 1):
    inputs, targets = map(paddle.to_tensor, common.batch([step, rank]))
    (loss := paddle.nn.functional.mse_loss(model(inputs), targets)).backward()
    optimizer.step()
    optimizer.clear_grad()
    if rank == 0:
        common.report(step, loss, options.step_time)
