"""What the parameter server and the trainers have in common."""

import os
import socket
import threading

import torch
from torch.distributed import rpc

_weights = torch.zeros(4)
_lock = threading.Lock()


def join_world(name):
    rpc.init_rpc(name, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))


def record(port, line):
    with socket.create_connection(("127.0.0.1", port)) as collector:
        collector.sendall(f"{line}\n".encode())


def apply_gradient(gradient):
    """Runs on the parameter server, and returns the new weights."""
    with _lock:
        _weights.sub_(0.05 * gradient)
        return _weights.clone()
