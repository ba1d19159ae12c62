# preloaded: timm.models
"""A library's exit hook keeps its place among the script's."""

import atexit

import timm

atexit.register(print, "SEEN registered first")

import timm.models

atexit.register(print, "SEEN registered last", timm.SIZE)
