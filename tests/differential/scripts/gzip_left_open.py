# preloaded: torch
"""A file that is left for the interpreter to close."""

import gzip

import torch  # noqa: F401


def unused():
    """Any function makes a cycle through the script's globals."""


predictions = gzip.open("out/predictions.gz", "wt")
predictions.write("x\n")
