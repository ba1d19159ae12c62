"""No framework: the processes get only rankwarden's own variables."""

from .base import Framework

FRAMEWORK = Framework(world=(), environment=lambda plan, seat, inherited: {})
