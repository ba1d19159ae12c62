"""One node in the simulation. It joins the real core, protocol and lease as `runtime/nodes/` does."""

import collections
import dataclasses
import math

from msgspec.structs import replace

from rankwarden.cluster.codec import Codec
from rankwarden.cluster.lease import Lease, renewal_interval
from rankwarden.cluster.messages import NodeEvidence, Offer, Report
from rankwarden.cluster.node import Node
from rankwarden.cluster.reporting import Reporter, awaits_the_leader, must_fence, orders_ending_last_round
from rankwarden.cluster.stores.base import LEADER
from rankwarden.core.lifecycle.machine import Lifecycle
from rankwarden.core.records import actions as act
from rankwarden.core.records import events as ev
from rankwarden.core.records.evidence import Evidence
from rankwarden.core.records.outcome import Cause, Culprit, Verdict
from rankwarden.core.records.placement import Placement
from rankwarden.plan.model import Kind

SILENCE = Culprit(cause=Cause.NODE_LOST, message="the store is out of reach")


@dataclasses.dataclass
class Process:
    kind: Kind
    round: int
    #: When it exits by itself.
    ends_at: float
    ignores_sigterm: bool
    is_ready: bool = False
    is_killed: bool = False
    signalled_at: float | None = None
    status: int | None = None


class Machine:
    def __init__(self, world, number, name=None):
        self.world, self.store, self.plan = world, world.store, world.plan
        self.id, self.core, self.ending = name or f"n{number}", Lifecycle(world.plan), None
        self.inbox, self.answers, self.outgoing = collections.deque(), collections.deque(), collections.deque()
        self.units, self.statuses, self.ports = {}, {}, (next(world.ports),)
        #: The last board that the core was told of, and the one that began its latest round.
        self.obeyed = self.opened = None
        #: Its id in that round.
        self.opened_as = None
        #: For `should_stop`, in the latest round: the calls that the ranks have made, and the one to stop at.
        self.calls = self.stop_at = None
        self.lease, self.next_renewal, self.answer_due_at = Lease(self.store.timeout, world.now), 0.0, math.inf
        self.is_member, self.is_cut_off, self.is_stranded = True, False, False
        # What the simulation itself knows, for the checks.
        self.heals_at, self.answered_at = 0.0, world.now
        self.was_given_up = self.was_silent = False
        counts = {"counts_if_first": self.plan.counts(), "counts": self.plan.counts(first_node=False)}
        offer = Offer(id=self.id, host=self.id, address=self.id, node_rank=number, started_at=-60.0, **counts)
        offer = replace(offer, is_replaceable=self.plan.settings.on_node_stop == "wait")
        report = Report(node=offer, ports=self.ports)
        self.node = Node(self.plan, self.plan.rendezvous, "job", Codec("run", "secret"), self, report)
        self.reporter = Reporter(self.collect_evidence)
        self.post(ev.Begin())

    def has(self, *kinds):
        return any(process.kind in kinds for process in self.units.values())

    # The connection to the store

    @property
    def is_connected(self):
        return self.world.now >= self.heals_at and not self.is_stranded

    def send(self, to, text):
        assert to == LEADER
        self.outgoing.append(("mail", text))

    def publish(self, text):
        self.outgoing.append(("board", text))

    def deliver(self):
        kind, text = self.outgoing.popleft()
        self.store.mail_leader(text) if kind == "mail" else self.store.publish(self.id, text)

    def read(self):
        kind, *values = self.inbox.popleft()
        now = self.world.now
        if kind == "board":
            if self.node.on_board(values[0], now) and not self.is_cut_off:
                self.obey()
        else:
            getattr(self.node, f"on_{kind}")(*values, *[now] * (kind != "gone"))
        self.node.decide(now)

    # As `Membership`

    @property
    def next_timer(self):
        moments = [self.core.deadline, *(each.ends_at for each in self.units.values() if each.signalled_at is None)]
        if not self.is_stranded:
            moments += [self.next_renewal, self.heals_at, self.lease.stop_at, self.lease.kill_at]
            moments.append(self.node.leader and self.node.leader.deadline)
        return min((at for at in moments if at and at > self.world.now), default=math.inf)

    def on_time(self):
        now = self.world.now
        if not self.is_stranded and (now >= self.next_renewal or now >= self.lease.stop_at):
            self.next_renewal = now + renewal_interval(self.store.timeout)
            self.was_silent |= now - self.answered_at >= 0.699 * self.store.timeout
            self.check_lease()
            if self.is_connected:
                self.renew()
        if self.core.deadline is not None and self.core.deadline <= now:
            self.post(ev.TimePassed())
        if not self.is_stranded:
            assert now < self.answer_due_at, "the leader did not answer a stop or a failure"
            if self.node.leader and (self.node.leader.deadline or math.inf) <= now:
                self.node.decide(now)

    def renew(self):
        now = self.world.now
        if not self.is_member:
            self.is_member, self.lease = True, Lease(self.store.timeout, now)
            self.store.join([self], now)
            self.node.reconnect(self.id)
        if not self.store.renew(self.id, now):
            self.cut_off()
            self.post(ev.Fenced())
            self.rejoin()
            return
        self.lease.renew(now)
        self.answered_at = now
        if self.is_cut_off:
            self.is_cut_off = False
            self.obey()

    def check_lease(self):
        due = self.lease.due(self.world.now, self.could_be_replaced)
        if due.stop:
            self.cut_off()
        if due.fence:
            self.post(ev.Fenced())
        if due.give_up:
            self.is_stranded = True
            self.post(ev.Stranded(SILENCE))
        elif due.rejoin and self.is_member:
            self.rejoin()

    def cut_off(self):
        if not self.is_cut_off:
            self.is_cut_off = True
            self.post(ev.CutOff(SILENCE))

    def rejoin(self):
        self.id, self.is_member = f"{self.id}+", False
        self.inbox.clear()
        self.outgoing.clear()

    # As `Cluster`

    @property
    def could_be_replaced(self):
        terms, board = self.plan.rendezvous, self.obeyed
        may_be_leaving = self.core.is_ending and (terms.fewest < terms.most or self.node.report.node.is_replaceable)
        return bool(self.core.restarts_are_left or may_be_leaving) and not (board and (board.ending or board.stop))

    @property
    def may_leave(self):
        leader, board = self.node.leader, self.node.board
        return self.ending and (self.is_stranded or not (leader and board.ending and leader.is_needed))

    def obey(self):
        before, board, orders = self.obeyed, self.node.board, self.node.orders
        self.obeyed = board
        if board.halt and self.has(Kind.RANK) and self.calls is None:
            self.calls = self.world.rng.randint(0, 50)
            self.reporter.hold(self.core.position.round, self.calls)
        if earlier := orders_ending_last_round(before, board, orders):
            self.post(ev.Ordered(earlier))
        if must_fence(self.node.id, before, board):
            self.post(ev.Fenced())
        self.check_lease()
        self.post(ev.Ordered(orders))
        if board.stop_at is not None and board.round == self.core.position.round:
            self.world.checks.on_stop_at(self, board)
            self.stop_at = board.stop_at

    def post(self, event):
        now = self.world.now
        for action in self.core.step(event, now):
            self.world.checks.check(self, action)
            self.carry_out(action)
        if self.is_stranded:
            return
        position = self.core.position
        # A node that is cut off hears no answer, and it is the lease that ends its wait.
        is_waiting = awaits_the_leader(self.node.id, position, self.obeyed) and not self.was_silent
        self.answer_due_at = min(self.answer_due_at, now + 3 * self.store.timeout) if is_waiting else math.inf
        report = self.reporter.report(self.node.report.node, position, self.obeyed, self.ports, self.has(Kind.RANK))
        if report != self.node.report:
            self.node.tell(report, now)
            self.node.decide(now)

    def collect_evidence(self):
        placement = Placement(self.opened.sites, self.opened.index_of(self.opened_as))
        statuses = self.statuses.items()
        evidence = (Evidence(unit=placement.in_job(unit), rank=0, status=each, exited_at=0) for unit, each in statuses)
        return NodeEvidence(evidence=tuple(evidence), lost_port=self.world.rng.random() < self.world.lost_ports)

    # As `Job`

    def carry_out(self, action):
        world, rng = self.world, self.world.rng
        match action:
            case act.OpenAttempt():
                self.opened, self.opened_as, self.statuses, self.ports = self.obeyed, self.id, {}, (next(world.ports),)
                self.calls = self.stop_at = None
                self.was_given_up = self.was_silent = False
                self.answers = collections.deque([ev.AttemptOpened()])
                if rng.random() < world.trouble / 20:
                    world.checks.note_refusal(self)
                    self.answers[0] = ev.AttemptRefused(Verdict(Culprit(cause=Cause.PREFLIGHT, message="")))
            case act.Spawn(unit, _):
                kind = self.plan.role(unit.role).kind
                ends_at = world.now + rng.random() * world.longest_life if kind is Kind.RANK else math.inf
                ignores_sigterm = kind is Kind.RANK and rng.random() < world.ignored_sigterms
                self.units[unit] = Process(kind, self.opened.round, ends_at, ignores_sigterm)
            case act.Terminate(unit, _):
                self.units[unit].signalled_at = world.now
            case act.Kill(unit):
                self.units[unit].is_killed = True
            case act.Examine():
                self.answers.append(ev.Examined(rng.random() < 0.5))
            case act.Finish(ending):
                self.ending = ending

    def can_move(self, process):
        if process.status is not None or process.is_killed or not process.is_ready:
            return True
        if process.signalled_at is None:
            return process.ends_at <= self.world.now
        waits_to_be_told = process.kind is Kind.RANK and self.calls is not None and self.stop_at is None
        return not (process.ignores_sigterm or waits_to_be_told)

    def move(self, unit):
        process, world = self.units[unit], self.world
        if process.status is not None:
            del self.units[unit]
            self.post(ev.Emptied(unit))
        elif not (process.is_ready or process.is_killed):
            process.is_ready = True
            self.post(ev.BecameReady(unit))
        else:
            by_itself = process.signalled_at is None and not process.is_killed
            process.status = self.statuses[unit] = int(by_itself and world.rng.random() < world.trouble)
            if by_itself:
                world.checks.note_exit(process)
            self.post(ev.Exited(unit, process.status))
