"""One module for each framework: the environment variables it needs, and its errors that mean a peer failed."""

import importlib

from .base import Framework


def load(name: str) -> Framework:
    framework: Framework = importlib.import_module(f".{name.replace('-', '_')}", __name__).FRAMEWORK
    return framework
