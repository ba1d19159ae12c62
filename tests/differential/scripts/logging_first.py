# preloaded: torch
"""Logging is configured first. disable_existing_loggers is true by default, in fileConfig too."""

import logging
import logging.config

logging.config.dictConfig({"version": 1})

import torch

loggers = [each for name, each in logging.root.manager.loggerDict.items() if name.startswith("torch")]
print("SEEN disabled torch loggers:", sum(getattr(each, "disabled", False) for each in loggers))
print("SEEN c10d would log an error:", torch.distributed.distributed_c10d.logger.isEnabledFor(logging.ERROR))
