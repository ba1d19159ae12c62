"""torch.distributed.rpc: rpc roles and rank roles are one world."""

from msgspec.structs import replace

from ..plan.model import Kind
from . import torch

FRAMEWORK = replace(torch.FRAMEWORK, world=(Kind.RPC, Kind.RANK))
