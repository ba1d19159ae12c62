"""Checks each node's actions against what the simulation has injected, and against the other nodes' processes."""

import collections

from rankwarden.core.records import actions as act
from rankwarden.core.records import journal as j
from rankwarden.plan.model import Kind

KINDS = list(Kind)


class ClusterChecks:
    def __init__(self, world):
        self.world, self.plan = world, world.plan
        #: By round: the board that began it, and the call at which its ranks stop.
        self.rounds, self.stop_at = {}, {}
        self.failed_rounds, self.rounds_to_restart = set(), set()
        self.ranks_completed = collections.Counter()
        #: The machines that were told to stop, that failed their preflight, and that crashed.
        self.signalled, self.refused, self.crashed = set(), set(), set()
        #: By attempt, the restart that was announced for it.
        self.restarts = {}
        self.signals_to_live_ranks = self.fenced_ranks = 0

    def note_exit(self, process):
        if process.status:
            self.failed_rounds.add(process.round)
        else:
            self.ranks_completed[process.round] += 1

    def note_refusal(self, machine):
        self.refused.add(machine)
        self.failed_rounds.add(machine.opened.round)

    def all_ranks_completed(self, board):
        return self.ranks_completed[board.round] == sum(site.counts["rank"] for site in board.sites)

    def has_trouble(self, board):
        """Whether something was injected that ends this round."""
        machines = [self.world.machines[site.host] for site in board.sites]
        if any(each.was_silent or each in self.crashed for each in machines):
            self.failed_rounds.add(board.round)
        # A node may have been chosen just as it was lost, or left.
        has_gone = any(site.id not in self.world.store.members for site in board.sites)
        return board.round in self.failed_rounds or has_gone

    def has_reason_to_halt(self, board):
        has_room = len(board.sites) < self.plan.rendezvous.most
        may_grow = has_room and len(self.world.store.heard_at) > len(board.sites)
        is_asked_for = self.signalled or board.round in self.rounds_to_restart
        return self.has_trouble(board) or is_asked_for or may_grow or self.all_ranks_completed(board)

    def check(self, machine, action):
        match action:
            case act.OpenAttempt(attempt):
                self._on_open(machine, attempt)
            case act.Spawn(unit, _):
                self._on_spawn(machine, unit)
            case act.Terminate(unit, _):
                self._on_signal(machine, machine.units[unit])
            case act.Kill(unit):
                self._on_kill(machine, machine.units[unit])
            case act.Announce(j.RestartPlanned()):
                self._on_restart(machine.obeyed.decision)
            case act.Finish():
                assert not machine.units

    def on_stop_at(self, machine, board):
        assert self.stop_at.setdefault(board.round, board.stop_at) == board.stop_at, "two calls to stop at"
        assert machine.was_given_up or board.stop_at > (machine.calls or 0), "a rank is past the call to stop at"

    def _on_open(self, machine, attempt):
        board = machine.obeyed
        assert self.rounds.setdefault(board.round, board).attempt == attempt
        assert board.sites[board.index_of(machine.id)].ports == machine.ports, "these ports are no longer held"
        assert not machine.has(Kind.RPC, Kind.RANK), "two attempts overlap"
        if before := self.rounds.get(board.round - 1):
            assert self.has_reason_to_halt(before), "a healthy group was restarted"

    def _on_spawn(self, machine, unit):
        assert unit not in machine.units, "a unit was started twice"
        if self.plan.role(unit.role).kind is Kind.SINK:
            return
        for other in self.world.living:
            for process in other.units.values():
                if process.kind is not Kind.SINK and process.round != machine.opened.round:
                    # The others cannot wait for a lost node's processes to go, so it has to have killed them.
                    assert other.was_given_up and process.is_killed, "two groups are alive"
            if unit.role == "rank" and other.opened and other.opened.round == machine.opened.round:
                assert other.was_silent or all(each.is_ready for each in other.units.values() if each.kind is Kind.RPC)

    def _on_signal(self, machine, process):
        self.signals_to_live_ranks += process.kind is Kind.RANK and process.status is None
        if process.kind is not Kind.SINK:
            assert self.has_reason_to_halt(machine.opened), "a healthy group was signalled"
        if machine.node.index is not None and not machine.was_silent:
            later = KINDS[KINDS.index(process.kind) + 1 :]
            others = (each for each in self.world.living if not each.was_given_up)
            assert not any(each.has(*later) for each in others), "the stop order is broken"

    def _on_kill(self, machine, process):
        now, grace = self.world.now, self.plan.role("rank").grace
        self._on_signal(machine, process)
        if process.signalled_at is not None and now >= process.signalled_at + grace:
            assert process.ignores_sigterm or machine.was_silent, "a rank was never told at which call to stop"
        else:
            assert now - machine.answered_at >= 0.849 * self.world.store.timeout, "fenced too early"
            assert process.kind is not Kind.SINK
            self.fenced_ranks += process.kind is Kind.RANK and process.status is None

    def _on_restart(self, decision):
        assert self.restarts.setdefault(decision.attempt, decision.restart) == decision.restart
        assert len(self.restarts) <= self.plan.settings.max_restarts, "more restarts than the budget"
