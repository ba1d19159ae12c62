# preloaded: timm.models
"""A library's exit hook runs in the same order relative to the script's own hooks."""

import atexit

import timm

atexit.register(print, "SEEN registered first")

import timm.models

atexit.register(print, "SEEN registered last", timm.SIZE)
