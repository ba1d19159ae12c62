# flags: --nproc-per-node 2
# preloaded: datasets
# restart: no
"""Each rank maps a dataset with a function that cannot be hashed, so `datasets` draws a random cache name."""

import torch.distributed as dist
from transformers import Trainer  # noqa: F401
import datasets

datasets.disable_progress_bars()
dist.init_process_group("gloo")
rank = dist.get_rank()
if rank == 0:
    datasets.Dataset.from_dict({"x": [1, 2, 3]}).save_to_disk("data")
dist.barrier()


class AddRank:
    def __init__(self):
        self.handle = (n for n in ())  # Anything that dill cannot pickle.

    def __call__(self, row):
        return {"x": row["x"] + 100 * rank}


for turn in range(2):
    if turn == rank:  # As under main_process_first().
        mapped = datasets.load_from_disk("data").map(AddRank())
        print(f"SEEN rank {rank} trains on {list(mapped['x'])}", flush=True)
    dist.barrier()
dist.destroy_process_group()
