"""Data-parallel JAX on CPU, with one device in each process."""

import os

import common
import jax
from jax.sharding import NamedSharding, PartitionSpec

options = common.options()
jax.distributed.initialize(
    num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
    process_id=int(os.environ["JAX_PROCESS_ID"]),
    cluster_detection_method="deactivate",
)
split = NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), PartitionSpec("data"))


@jax.jit
def descend(weights, inputs, targets):
    loss, gradient = jax.value_and_grad(lambda weights: ((inputs @ weights - targets) ** 2).mean())(weights)
    return weights - 0.05 * gradient, loss


weights = jax.numpy.zeros((common.FEATURES, 1))
for step in range(1, options.steps + 1):
    own = common.batch([step, jax.process_index()])
    weights, loss = descend(weights, *(jax.make_array_from_process_local_data(split, part) for part in own))
    loss.block_until_ready()
    if jax.process_index() == 0:
        common.report(step, loss, options.step_time)
