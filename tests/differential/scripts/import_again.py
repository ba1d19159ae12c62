"""Reloading a library, and importing it anew after taking it out of `sys.modules`."""

import importlib
import sys

import timm

timm.SIZE = 1

import timm.models

timm.SIZE = 2
print("SEEN", importlib.reload(timm.models).SAW["constant"], timm.seed())
timm.SIZE = 3
del sys.modules["timm.models"]
print("SEEN", importlib.import_module("timm.models").SAW["constant"], timm.seed())
