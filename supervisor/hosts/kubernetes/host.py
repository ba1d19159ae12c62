"""The pod's grace, and its termination message."""

import contextlib
import os
from collections.abc import Mapping, Sequence

from ...plan.model import Plan
from ...plan.settings import Settings
from ..base import Host
from . import operators

#: Kubernetes's default for terminationGracePeriodSeconds. Only its API knows the real value.
_USUAL_GRACE = 30.0
#: For a container with a terminationMessagePath of its own.
_MESSAGE_VARIABLE = "RANKWARDEN_TERMINATION_LOG"


class KubernetesHost(Host):
    name = "Kubernetes"
    variable_prefixes = ("KUBERNETES_", "HOSTNAME", "JOB_COMPLETION_INDEX", "LWS_", "VC_", "VK_")

    def __init__(self, plan: Plan, environ: Mapping[str, str]) -> None:
        self._warnings = operators.warnings(plan.settings, environ)
        self._message_file = None
        if _is_in_pod(environ):
            self._message_file = environ.get(_MESSAGE_VARIABLE) or "/dev/termination-log"
            # Slurm in a pod has a deadline of its own.
            if plan.settings.stop_deadline is None and "SLURM_JOB_ID" not in environ:
                self._assume_grace(max(role.grace for role in plan.roles))

    def _assume_grace(self, longest: float) -> None:
        if longest > _USUAL_GRACE:
            # Whoever asks for that has raised the pod's too, and a guess would cut their checkpoint short.
            assumption = f"the pod's grace is taken to be long enough for a grace of {longest:g} s"
        else:
            self.kill_wait = _USUAL_GRACE
            assumption = f"the pod's grace is taken to be {_USUAL_GRACE:g} s, and a stop is fitted into that"
        self._warnings.append(f"{assumption}; give its terminationGracePeriodSeconds as --stop-deadline")

    @staticmethod
    def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
        return operators.place(settings, environ)

    @classmethod
    def claim(cls, plan: Plan) -> Host | None:
        is_ours = _is_in_pod(os.environ) or operators.warnings(plan.settings, os.environ)
        return cls(plan, os.environ) if is_ours else None

    def warnings(self) -> Sequence[str]:
        return self._warnings

    def keep_summary(self, text: str) -> None:
        """The file is a mount, so it cannot be replaced. What the job itself has written there stays."""
        if self._message_file:
            with (
                contextlib.suppress(OSError),
                open(os.open(self._message_file, os.O_WRONLY | os.O_APPEND), "wb") as log,
            ):
                log.write(f"{text}\n".encode(errors="replace"))


def _is_in_pod(environ: Mapping[str, str]) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environ
