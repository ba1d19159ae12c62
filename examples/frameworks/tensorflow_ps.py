"""ParameterServerStrategy. Every role runs this file; TF_CONFIG gives each process its task."""

import common
import tensorflow as tf

import rankwarden

options = common.options()
resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type != "chief":
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc").join()

strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    weights = tf.Variable(tf.zeros((common.FEATURES, 1)))


@tf.function
def descend(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((inputs @ weights - targets) ** 2)
    weights.assign_sub(0.05 * tape.gradient(loss, weights))
    return loss


for step in range(1, options.steps + 1):
    loss = coordinator.schedule(descend, args=tuple(map(tf.constant, common.batch(step)))).fetch()
    # The steps run inside a graph, where rankwarden cannot see them, so report them.
    rankwarden.heartbeat(step)
    common.report(step, loss, options.step_time)
coordinator.join()
