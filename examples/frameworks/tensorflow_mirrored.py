"""MultiWorkerMirroredStrategy."""

import common
import tensorflow as tf

options = common.options()
strategy = tf.distribute.MultiWorkerMirroredStrategy()
worker = strategy.cluster_resolver.task_id
with strategy.scope():
    weights = tf.Variable(tf.zeros((common.FEATURES, 1)), aggregation=tf.VariableAggregation.MEAN)


def descend_on_one(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((inputs @ weights - targets) ** 2)
    weights.assign_sub(0.05 * tape.gradient(loss, weights))
    return loss


descend = tf.function(lambda *batch: strategy.run(descend_on_one, batch))
for step in range(1, options.steps + 1):
    loss = descend(*map(tf.constant, common.batch([step, worker])))
    if worker == 0:
        common.report(step, loss, options.step_time)
