"""The interface of a host: whatever started the supervisor, and may stop it or want to hear from it.

A job can have several hosts or none. They are found before the guardian forks, so keep their imports light.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from ..core.records import journal as j
from ..core.records.events import Event
from ..core.records.journal_format import Level, Record
from ..core.records.outcome import Ending
from ..plan.model import Plan
from ..plan.settings import Settings

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

#: Holds the secret with which the nodes sign their messages.
SECRET_VARIABLE = "RANKWARDEN_SECRET"


class Services(Struct, frozen=True, kw_only=True):
    """What the supervisor offers a host."""

    loop: "AbstractEventLoop"
    record: Callable[[Record], None]
    post: Callable[[Event], None]
    #: Acts as if the supervisor had received that signal.
    on_signal: Callable[[int], None]
    #: Starts a command at once, with a timeout. Gives what it printed, or nothing if it could not run.
    output_of: Callable[[Sequence[str], float], Awaitable[str]]
    #: Has `Host.relay` called with the text in the guardian, which is the process that the host started.
    send_to_guardian: Callable[[str], None]
    #: The job's state in a few words.
    status: Callable[[], str]


class ExitStatus(NamedTuple):
    """How the command that the user started is to end."""

    exit_code: int
    die_by: int | None


class Host:
    """Every method does nothing here. A host overrides those that it needs."""

    #: As messages show it.
    name = "the host"
    #: Those of its variables that differ between runs of one job. The cache of imports ignores them.
    variable_prefixes: tuple[str, ...] = ()
    #: False if the host tracks processes by its own cgroup, so that we must not move them to ours.
    allows_cgroup = True
    #: The signal that warns of a preemption or a time limit.
    warning_signal: int | None = None
    #: The job cannot go on without this node.
    is_vital = False
    #: Seconds from any SIGTERM to SIGKILL, if that is known or assumed ahead. `--stop-deadline` overrides it.
    kill_wait: float | None = None

    # Before the job starts

    @staticmethod
    def place(settings: Settings, environ: Mapping[str, str]) -> Settings:
        """Fill in what the host knows about the job's nodes, and the user has left out."""
        return settings

    @classmethod
    def claim(cls, plan: Plan) -> "Host | None":
        """None if the job does not run under this host. Remove the variables that the job must not inherit."""
        return None

    def warnings(self) -> Sequence[str]:
        return ()

    def shared_secret(self, state_folder: Path) -> str | None:
        """Something that only the job's nodes know, for when the user has given no secret."""
        return None

    # In the supervisor

    def start(self, services: Services) -> None:
        """Called before the first record."""

    def on_record(self, record: Record) -> None:
        """Called with everything that goes into the journal."""

    def on_deadline(self, deadline: float | None) -> None:
        """The supervisor may wait until then, on the monotonic clock, with nothing to report."""

    def on_sigterm(self) -> None:
        """Called at every SIGTERM. `slurm/host.py` has an example.

        If SIGKILL will follow, record `HostDeadlineLearnt`, and post the event `HostDeadline`. Its moment has to
        be early enough for the result to be written afterwards.
        """

    def format_message(self, text: str, level: Level) -> str:
        """For one of our own messages on stderr."""
        return text

    def finish(self, ending: Ending, status: ExitStatus) -> ExitStatus:
        """The job is over. Tell the host, and return the status that it will understand.

        It is called after `on_finish`, and not at all if the supervisor has been killed.
        """
        return status

    # In the guardian

    def relay(self, text: str) -> None:
        """Called with each text that any host has sent to the guardian."""

    def keep_summary(self, text: str) -> None:
        """Called with the last screen of a job that has not completed, even if the supervisor has been killed."""


def means_ready(record: Record) -> bool:
    """Whoever started this node need wait no longer: its group runs, or it is a spare."""
    return isinstance(record, j.GroupReady) or (isinstance(record, j.NodesAgreed) and record.node is None)
