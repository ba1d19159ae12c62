"""A data server for one trainer: a batch of a noisy linear problem for each request. Usage: loader.py NAME"""

import json
import random
import socket
import sys

WEIGHTS = [0.5, -1.0, 2.0, 0.25]


def sample():
    inputs = [random.gauss(0, 1) for _ in WEIGHTS]
    return [*inputs, sum(map(float.__mul__, inputs, WEIGHTS)) + random.gauss(0, 0.01)]


with socket.socket(socket.AF_UNIX) as server:
    server.bind(f"\0loader-{sys.argv[1]}")
    server.listen()
    print("serving batches")
    while True:
        with server.accept()[0] as trainer:
            trainer.sendall(json.dumps([sample() for _ in range(32)]).encode())
