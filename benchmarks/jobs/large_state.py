"""Ranks with 512 MiB of weights each, kept in one of three ways. Usage: large_state.py rankwarden|dcp|dlrover

A step changes one weight and has one collective, so that a restart's time is that of getting the state back.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

dist.init_process_group("gloo")
WAY, RANK = sys.argv[1], dist.get_rank()
model = torch.nn.ParameterDict({f"rank{RANK}_{index}": torch.empty(2**22) for index in range(32)})
for weights in model.values():
    weights.detach().fill_(0)


def with_rankwarden():
    import rankwarden

    return rankwarden.keep_state(model=model).commit


def with_dcp():
    if os.path.exists("checkpoint/.metadata"):
        dcp.load(model.state_dict(), checkpoint_id="checkpoint")
        return lambda: None
    return lambda: os.path.exists("checkpoint/.metadata") or dcp.save(model.state_dict(), checkpoint_id="checkpoint")


def with_dlrover():
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    world = dist.get_world_size()
    checkpointer = DdpCheckpointer("flash", local_shard_num=world, global_shard_num=world)
    if kept := checkpointer.load_checkpoint():
        model.load_state_dict(kept)
        return lambda: None
    saves = iter([lambda: checkpointer.save_checkpoint(1, model.state_dict(), storage_type=StorageType.MEMORY)])
    return lambda: next(saves, bool)()


save = globals()[f"with_{WAY}"]()
is_restored = bool(weights[0])
for step in range(10**9):
    weights.detach()[0] += 1
    dist.all_reduce(torch.ones(1))
    if step == 0:
        os.write(1, f"stepped {int(is_restored)} {os.getpid()} {time.monotonic()}\n".encode())
    save()
    if step == 2:
        os.write(1, b"saved\n")
    time.sleep(0.05)
