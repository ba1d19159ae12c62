"""The messages between nodes. Each node sends the leader a Report; the leader publishes one Board for all.

Nodes of different releases can meet, so a field that is renamed keeps its old `name` on the wire.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from ..core.diagnosis.leavers import FinalCount
from ..core.records.evidence import Evidence
from ..core.records.orders import Halt, Position, RestartDecision, Stop
from ..core.records.outcome import Ending
from ..core.records.placement import Site
from ..plan.values import MAX_PROCESSES

Name = Annotated[str, Meta(max_length=255)]
Count = Annotated[int, Meta(ge=0, le=MAX_PROCESSES)]
Port = Annotated[int, Meta(ge=1, le=65535)]
#: Kinds of question that are asked every few seconds for as long as a job runs. Only the newest matters.
_PERIODIC = ("tracks", "waits")


class Limits(Struct, frozen=True, kw_only=True):
    """--nnodes and --max-restarts. Each node has its own, and the board has the job's."""

    fewest: Count
    most: Count
    max_restarts: Annotated[int, Meta(ge=0)]


class Offer(Struct, frozen=True, kw_only=True):
    """What a node says about itself when it joins. One that rejoins after being lost has a new id."""

    id: Name
    host: Name
    address: Name
    #: See `Site`.
    is_at_endpoint: bool = False
    #: As the user or the scheduler gave it.
    node_rank: int | None = None
    #: Only the static back end gives each node a rank of its own. For the others it just orders the nodes.
    may_share_rank: bool = False
    #: When its supervisor started, on its own clock.
    started_at: float | None = None
    #: Orders the nodes that have no rank.
    hint: int = 0
    #: It serves the store or runs the batch script, so the job cannot go on without it.
    is_vital: bool = False
    #: It has `--on-node-stop wait`: at SIGTERM it leaves, even if it serves the store, and the others wait.
    is_replaceable: bool = False
    #: The settings that nodes compare. An earlier release needs all of them to be the same.
    terms: dict[str, str] = {}
    #: None from an earlier release, which obeys its own flags and not the board's.
    limits: Limits | None = None
    #: Its processes by role, if it is the first node, and if it is not.
    counts_if_first: dict[str, Count]
    counts: dict[str, Count]
    named_ports: dict[str, Port] = {}

    @property
    def unique_rank(self) -> int | None:
        return None if self.may_share_rank else self.node_rank


class NodeEvidence(Struct, frozen=True, kw_only=True):
    """A node's evidence about a failed attempt, with units numbered across the job, and times on its own clock."""

    evidence: tuple[Evidence, ...]
    #: Set if the failure that it noticed was a hang.
    still_for: float | None = None
    lost_port: bool = False
    warm_start_differed: bool = False
    forked_with_grpc: bool = False


class Past(Struct, frozen=True, kw_only=True):
    """How far the job had got in a store whose node has left. The nodes that stay bring it to the next store."""

    job: Name
    round: int
    next_attempt: int
    restarts_used: int
    named_ports: dict[str, int]


class Report(Struct, frozen=True, kw_only=True, tag="report"):
    node: Offer
    serial: int = 0
    sent_at: float = 0.0
    position: Position = Position()
    #: Ports that it keeps free for the next round.
    ports: tuple[Port, ...] = ()
    #: It would serve the ranks' store on the first of them.
    serves_store: bool = False
    #: The latest round that it knows to be over.
    saw_halt: int = 0
    #: For `should_stop`: the most calls that any of its ranks has made. They wait for the answer.
    holding: int | None = None
    node_evidence: NodeEvidence | None = field(default=None, name="dossier")
    #: Once all its ranks are done.
    final_counts: tuple[FinalCount, ...] = ()
    #: It knows that this store is about to go.
    saw_store_leave: bool = False
    past: Past | None = None


class Question(Struct, frozen=True, kw_only=True, tag="question"):
    """A request to every node of the round, such as for its stacks. The leader puts it on the board."""

    asker: Name
    number: int
    what: Name
    details: dict[str, Any] = {}

    def replaces(self, earlier: "Question") -> bool:
        return self.what in _PERIODIC and (self.asker, self.what) == (earlier.asker, earlier.what)


class Answer(Struct, frozen=True, kw_only=True, tag="answer"):
    sender: Name
    number: int
    content: Any = None


class Arrival(Struct, frozen=True):
    id: str
    host: str
    node_rank: int | None


class Board(Struct, kw_only=True, tag="board"):
    """All that the nodes have agreed on. A new leader carries on from this alone."""

    job: Name
    #: Goes up when the leader needs everyone's report again, as a new leader does.
    term: int = 0
    version: int = 0
    round: int = 0
    attempt: int = 0
    restarts_used: int = 0
    #: The first leader's range of nodes, and the most restarts that any node of a round has allowed.
    limits: Limits | None = None
    sites: tuple[Site, ...] = ()
    named_ports: dict[str, int] = {}
    #: The nodes that belong to the job, and are not in the round.
    waiting: tuple[Arrival, ...] = ()
    lost: tuple[str, ...] = ()
    dismissed: tuple[str, ...] = ()
    #: Why a node may not join, by its id.
    refused: dict[str, str] = {}
    may_start: int = 0
    halt: Halt | None = None
    #: The reason, if `halt` is CHANGE.
    change: str | None = None
    examined: bool = False
    may_stop: int = 0
    stop: Stop | None = None
    #: For `should_stop`: the number of the call at which all ranks stop.
    stop_at: int | None = None
    decision: RestartDecision | None = field(default=None, name="ruling")
    decided_round: int = field(default=0, name="ruled_round")
    ending: Ending | None = None
    #: The node that runs `on_finish`.
    finish_hook_node: str | None = field(default=None, name="speaker")
    #: The node that runs `on_event`. It changes only when that node goes, which keeps the events in order.
    event_node: str | None = None
    questions: tuple[Question, ...] = ()
    #: The node that serves the store is leaving. No round follows here: the rest meet again in its replacement's store.
    store_leaves: bool = False
    #: The id that the job had in its first store, if this is a later one.
    first_job: Name | None = None

    @property
    def job_id(self) -> str:
        """As the job's processes know it."""
        return self.first_job or self.job

    @property
    def next_attempt(self) -> int:
        is_repeated = self.halt is Halt.FAILURE and self.decision is not None and self.decision.excused
        return self.attempt + (self.round > 0 and not is_repeated)

    @property
    def past(self) -> Past:
        return Past(
            job=self.job_id,
            round=self.round,
            next_attempt=self.next_attempt,
            restarts_used=self.restarts_used,
            named_ports=self.named_ports,
        )

    def index_of(self, node_id: str) -> int | None:
        return next((index for index, site in enumerate(self.sites) if site.id == node_id), None)

    def knows(self, node_id: str) -> bool:
        listed = [*self.refused, *self.dismissed, *(each.id for each in self.waiting)]
        return node_id in listed or self.index_of(node_id) is not None


Message = Report | Question | Answer | Board
