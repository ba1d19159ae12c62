"""No framework: the processes get rankwarden's own variables alone."""

from .base import Framework

FRAMEWORK = Framework(world=(), environment=lambda plan, seat, inherited: {})
