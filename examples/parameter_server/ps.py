"""The parameter server. It serves until it is told to stop, which is after the last trainer has gone."""

import argparse
import signal
import time

import shared
import torch
from torch.distributed import rpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--log-port", type=int, required=True)
arguments = parser.parse_args()

stopping = []
shared.join_world("ps")
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
shared.record(arguments.log_port, "ps serving")
while not stopping:
    time.sleep(0.1)
shared.record(
    arguments.log_port, f"ps final weights {shared.apply_gradient(torch.zeros(4)).round(decimals=1).tolist()}"
)
rpc.shutdown(graceful=False)
