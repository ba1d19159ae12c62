# preloaded: torch
"""Imports at the top, and load_dotenv() after them."""

import io

import torch
from dotenv import load_dotenv

load_dotenv(stream=io.StringIO("TORCH_COMPILE_DISABLE=1"))
graphs = []


def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward


torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(2))
print("SEEN graphs compiled:", len(graphs))
