"""Transformers' Trainer and Accelerate, which need nothing beyond torchrun's variables."""

from . import torch

FRAMEWORK = torch.FRAMEWORK
