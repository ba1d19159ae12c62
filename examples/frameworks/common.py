"""What these examples share: their options, and a small regression problem."""

import argparse
import os
import time

import numpy

FEATURES = 8


def options(**more):
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=int(os.environ.get("EXAMPLE_STEPS", 60)))
    parser.add_argument("--step-time", type=float, default=float(os.environ.get("EXAMPLE_STEP_TIME", 0)))
    parser.add_argument("--folder", default=os.environ.get("RANKWARDEN_RUN_DIR", "."), help="for checkpoints")
    for name, default in more.items():
        parser.add_argument(f"--{name}", default=default)
    return parser.parse_args()


def batch(seed, size=32):
    inputs = numpy.random.default_rng(seed).standard_normal((size, FEATURES), dtype="float32")
    return inputs, inputs @ numpy.linspace(-1, 1, FEATURES, dtype="float32")[:, None]


def report(step, loss, pause):
    print(f"step {step} loss {float(loss):.5f}", flush=True)
    time.sleep(pause)
