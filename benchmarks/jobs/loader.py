"""Prints the seconds that an epoch with 4 workers takes. Usage: loader.py short|steady"""

import sys
import time

import torch


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 256 if sys.argv[1] == "short" else 40_000

    def __getitem__(self, index):
        return torch.rand(3, 64, 64).flip(2), index


if __name__ == "__main__":
    began = time.perf_counter()
    for number, _ in enumerate(torch.utils.data.DataLoader(Images(), batch_size=32, num_workers=4)):
        if number == 100:
            began = time.perf_counter()
    print(time.perf_counter() - began)
