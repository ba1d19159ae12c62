# preloaded: torch
"""A file that is left for the interpreter to close."""

import gzip

import torch  # noqa: F401


def unused():
    """Defining any function puts the script's globals in a reference cycle."""


predictions = gzip.open("out/predictions.gz", "wt")
predictions.write("x\n")
