"""Python can resize a tuple that it is still building only if nothing else holds it."""

import importlib

import timm

names = tuple(importlib.import_module(name).__name__ for name in ("timm.models", "einops"))
print("SEEN", names, timm.SIZE)
