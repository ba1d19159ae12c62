# flags: --nproc-per-node 2
"""The functions that the probe wraps to find hidden exceptions and waits behave as they do without it."""

import contextlib
import inspect
import os
import pickle
import sys
import threading

import torch
import torch.distributed as dist

for arguments in ((), (3,), ("text",), ((1, 2),), (1, 2)):
    try:
        sys.exit(*arguments)
    except (SystemExit, TypeError) as error:
        print("SEEN", repr(error))
for function in (sys.exit, os._exit, dist.init_process_group, dist.destroy_process_group):
    print("SEEN", function.__name__, inspect.isroutine(function), pickle.loads(pickle.dumps(function)) is function)
print("SEEN", list(inspect.signature(dist.init_process_group).parameters))

threading.excepthook = lambda details: print("SEEN", repr(details.exc_value))
for target in (lambda: 1 / 0, sys.exit):
    (thread := threading.Thread(target=target)).start()
    thread.join()

dist.init_process_group("gloo")
token = torch.tensor([dist.get_rank() + 5])
(dist.recv if dist.get_rank() else dist.send)(token, 1 - dist.get_rank())
print("SEEN", token.item(), sorted(name for name in os.environ if "BUFFER_SIZE" in name))
with contextlib.suppress(KeyError):
    try:
        raise KeyError
    finally:
        dist.barrier()
        dist.destroy_process_group()
