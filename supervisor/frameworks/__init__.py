"""One module for each framework: the variables that it needs, and the errors that mark a victim."""

import importlib

from .base import Framework


def load(name: str) -> Framework:
    framework: Framework = importlib.import_module(f".{name.replace('-', '_')}", __name__).FRAMEWORK
    return framework
