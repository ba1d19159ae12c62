"""The hosts that rankwarden knows, and those of one job as a single `Host`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core.records.journal_format import Level, Record
from ..core.records.outcome import Ending
from ..plan.model import Plan
from ..plan.settings import Settings
from .base import ExitStatus, Host, Services
from .kubernetes.host import KubernetesHost
from .slurm.host import SlurmHost
from .systemd.host import SystemdHost

#: Messages name the first of these that a job runs under.
KNOWN_HOSTS: tuple[type[Host], ...] = (SlurmHost, KubernetesHost, SystemdHost)


class AllHosts(Host):
    """Passes each call on to every host that the job runs under."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        self.name = hosts[0].name if hosts else self.name
        self.allows_cgroup = all(host.allows_cgroup for host in hosts)
        self.warning_signal = next(filter(None, (host.warning_signal for host in hosts)), None)
        self.is_vital = any(host.is_vital for host in hosts)
        self.kill_wait = min(filter(None, (host.kill_wait for host in hosts)), default=None)

    @staticmethod
    def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
        for kind in KNOWN_HOSTS:
            settings = kind.place(settings, environ)
        return settings

    @classmethod
    def claim(cls, plan: Plan) -> Host:
        return cls([host for kind in KNOWN_HOSTS if (host := kind.claim(plan))])

    def warnings(self) -> Sequence[str]:
        return [warning for host in self._hosts for warning in host.warnings()]

    def shared_secret(self, state_folder: Path) -> str | None:
        return next(filter(None, (host.shared_secret(state_folder) for host in self._hosts)), None)

    def start(self, services: Services) -> None:
        for host in self._hosts:
            host.start(services)

    def on_record(self, record: Record) -> None:
        for host in self._hosts:
            host.on_record(record)

    def on_deadline(self, deadline: float | None) -> None:
        for host in self._hosts:
            host.on_deadline(deadline)

    def on_sigterm(self) -> None:
        for host in self._hosts:
            host.on_sigterm()

    def format_message(self, text: str, level: Level) -> str:
        for host in self._hosts:
            text = host.format_message(text, level)
        return text

    def finish(self, ending: Ending, status: ExitStatus) -> ExitStatus:
        for host in self._hosts:
            status = host.finish(ending, status)
        return status

    def relay(self, text: str) -> None:
        for host in self._hosts:
            host.relay(text)

    def keep_summary(self, text: str) -> None:
        for host in self._hosts:
            host.keep_summary(text)


def is_host_variable(name: str) -> bool:
    """Of any known host, whether or not the job runs under it."""
    return any(name.startswith(kind.variable_prefixes) for kind in KNOWN_HOSTS)
