"""PaddlePaddle's parameter-server mode. Servers and trainers both run this file; TRAINING_ROLE says which."""

import os

import common
import numpy
import paddle
from paddle.distributed import fleet

options = common.options()
# Paddle writes descriptions of its programs to the working folder.
os.chdir(options.folder)
paddle.enable_static()
fleet.init()
inputs = paddle.static.data("inputs", [None, common.FEATURES])
targets = paddle.static.data("targets", [None, 1])
prediction = paddle.static.nn.fc(inputs, 1, weight_attr=paddle.ParamAttr("weights"), bias_attr=False)
strategy = fleet.DistributedStrategy()
strategy.a_sync = True
fleet.distributed_optimizer(paddle.optimizer.Adam(0.02), strategy).minimize(paddle.mean((prediction - targets) ** 2))

if fleet.is_server():
    fleet.init_server()
    fleet.run_server()

executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(paddle.static.default_startup_program())
fleet.init_worker()

samples = os.path.join(options.folder, f"samples-{fleet.worker_index()}.txt")
with open(samples, "w") as file:
    for features, (target,) in zip(*common.batch(fleet.worker_index(), size=256), strict=True):
        print(common.FEATURES, *features, 1, target, file=file)
dataset = paddle.distributed.QueueDataset()
dataset.init(batch_size=32, thread_num=1, use_var=[inputs, targets])
dataset.set_filelist([samples])

held_out, expected = common.batch(1000)
for step in range(1, options.steps + 1):
    executor.train_from_dataset(paddle.static.default_main_program(), dataset)
    weights = numpy.array(paddle.static.global_scope().find_var("weights").get_tensor())
    if fleet.is_first_worker():
        common.report(step, ((held_out @ weights - expected) ** 2).mean(), options.step_time)
fleet.stop_worker()
