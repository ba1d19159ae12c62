# preloaded: torch
"""Files that the script and a library leave open until the interpreter exits."""

import gzip
import os
import zipfile

import torch

ATTEMPT = os.environ["TORCHELASTIC_RESTART_COUNT"]


class Farewell:
    def __del__(self):
        print("SEEN a destructor")


def rows():
    try:
        yield
    finally:
        print("SEEN a generator's finally")


archive = zipfile.ZipFile(f"out/script{ATTEMPT}.zip", "w")
archive.writestr("a", "kept")
torch.utils.data.kept = gzip.open(f"out/library{ATTEMPT}.gz", "wt")
torch.utils.data.kept.write("kept too")
plain, farewell, reading = open(f"out/plain{ATTEMPT}", "w"), Farewell(), rows()
plain.write("and this")
next(reading)
