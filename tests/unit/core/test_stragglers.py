"""Simulated jobs, seen as the probes would see them: at ticks, a little late, and on clocks that differ."""

import bisect
import random

import pytest

from rankwarden.core.health.clock_offset import ClockOffset
from rankwarden.core.health.history import History
from rankwarden.core.health.stragglers import StragglerFinder
from rankwarden.core.health.waiting import waits_of
from rankwarden.core.records.collectives import GroupCount
from rankwarden.core.records.probe_messages import Counts
from rankwarden.inside.listener import TICK

ROUND = 20


class Job:
    """`groups` are ranges of ranks. A collective ends when all its members have begun it."""

    def __init__(self, size, groups=None, with_transfers=()):
        self.size, self.random = size, random.Random(size)
        self.groups, self.with_transfers = {"world": range(size)} if groups is None else groups, with_transfers
        self.now = [0.0] * size
        self.times = [{name: [] for name in ("step", *self.groups)} for _ in range(size)]

    def work(self, seconds_of):
        self.now = [at + seconds_of(rank) * self.random.uniform(0.9, 1.1) for rank, at in enumerate(self.now)]

    def count(self, name, ranks):
        for rank in ranks:
            self.times[rank][name].append(self.now[rank])

    def meet(self, *names):
        for name in names:
            self.count(name, members := self.groups[name])
            ended = max(self.now[rank] for rank in members) + 0.0005
            self.now = [ended if rank in members else at for rank, at in enumerate(self.now)]

    def run(self, one_step, seconds=120):
        step = 0
        while min(self.now) < seconds:
            one_step(self, step := step + 1)
            self.count("step", range(self.size))
        self.seconds = seconds
        return self

    def counts(self, rank, at):
        done = {name: bisect.bisect(times, at) for name, times in self.times[rank].items()}
        groups = tuple(
            GroupCount(name, ((each.start, each.stop, each.step),), done[name], name in self.with_transfers)
            for name, each in self.groups.items()
            if rank in each
        )
        return Counts(steps=done["step"], collectives=sum(each.begun for each in groups), groups=groups)

    def watch(self, early=lambda rank: 0.0, clock_error=0.0):
        """Returns each change in the set of stragglers with its time, and each rank's mean share of waiting."""
        histories, finder, changes = [History() for _ in range(self.size)], StragglerFinder(), []
        waited, last = [0] * self.size, int(self.seconds / TICK)
        for tick in range(last):
            for rank, history in enumerate(histories):
                at = tick * TICK + self.random.uniform(0.001, 0.003)
                history.add(at, self.counts(rank, at - early(rank)))
            if tick and tick % ROUND == 0:
                ticks = range(tick - ROUND, tick + 1)
                tracks = [history.track("r", rank, ticks, 0) for rank, history in enumerate(histories)]
                finder.take(tick * TICK, tracks, waits := waits_of(tracks, clock_error))
                for rank, each in waits.items():
                    waited[rank] += len(each.waiting - {0}) / last
                if (found := {rank for _, rank in finder.found}) != (changes[-1][1] if changes else set()):
                    changes.append((tick * TICK, found))
        return changes, waited

    def stragglers(self, **options):
        return [found for _, found in self.watch(**options)[0]]


def data_parallel(seconds_of):
    def one_step(job, step):
        job.work(lambda rank: seconds_of(rank, step))
        job.meet("world")

    return one_step


@pytest.mark.parametrize(("size", "pace", "seconds"), [(2, 0.02, 40), (4, 0.3, 40), (3, 4, 300)])
def test_a_rank_that_takes_three_times_as_long_is_found(size, pace, seconds):
    job = Job(size).run(data_parallel(lambda rank, _: pace * (3 if rank == 1 else 1)), seconds * 2)
    changes, waited = job.watch()
    assert [found for _, found in changes] == [{1}]
    assert 0.5 < waited[0] < 0.75 and waited[1] < 0.05


def test_all_the_ranks_of_a_slow_node_are_found():
    job = Job(8).run(data_parallel(lambda rank, _: 0.3 if rank >= 4 else 0.1), 60)
    assert job.stragglers()[-1] == {4, 5, 6, 7}


def test_in_a_mesh_the_rank_that_only_passes_a_delay_on_is_not_blamed():
    def one_step(job, step):
        job.work(lambda rank: 0.4 if rank == 1 else 0.1)
        job.meet("tensor0", "tensor1", "data0", "data1")

    groups = {"tensor0": range(2), "tensor1": range(2, 4), "data0": range(0, 4, 2), "data1": range(1, 4, 2)}
    assert Job(4, groups).run(one_step, 60).stragglers() == [{1}]


@pytest.mark.parametrize(("pace", "every", "pause"), [(0.05, 20, 2), (0.01, 500, 30), (2, 10, 20)])
@pytest.mark.parametrize("groups", [None, {}], ids=["collectives", "heartbeats"])
def test_a_rank_that_saves_now_and_then_is_no_straggler(pace, every, pause, groups):
    def one_step(job, step):
        job.work(lambda rank: pace + pause * (rank == 0 and step % every == 0))
        job.meet(*job.groups)

    changes, waited = Job(2, groups).run(one_step, 400).watch()
    assert changes == [] and (groups == {} or waited[1] > 0.4)


def test_ranks_that_are_late_in_turn_are_no_stragglers():
    luck = random.Random(0)
    assert Job(2).run(data_parallel(lambda *_: luck.expovariate(5)), 1500).stragglers() == []


def test_a_rank_that_is_only_late_more_often_than_the_other_is_no_straggler():
    luck = random.Random(0)
    job = Job(2).run(data_parallel(lambda rank, _: luck.expovariate(10 if rank else 16)), 300)
    assert job.stragglers() == []


@pytest.mark.parametrize("piped", ["world", "pipe"])
def test_the_stages_of_a_pipeline_are_no_stragglers(piped):
    def one_step(job, step):
        job.work((0.6, 0.2, 0.1).__getitem__)
        job.count(piped, [0, 1, 1, 2])
        job.meet("world")

    job = Job(3, {"world": range(3), "pipe": range(3)}, with_transfers=[piped])
    assert job.run(one_step, 60).stragglers() == []


def test_a_slow_copy_of_a_stage_is_found():
    def one_step(job, step):
        job.work(lambda rank: 0.4 if rank == 3 else 0.1)
        job.meet("data0", "data1", "world")

    groups = {"world": range(4), "pipe0": range(2), "pipe1": range(2, 4), "data0": range(0, 4, 2)}
    job = Job(4, groups | {"data1": range(1, 4, 2)}, with_transfers=["pipe0", "pipe1"])
    assert job.run(one_step, 60).stragglers() == [{3}]


def test_a_collective_that_runs_in_the_background_keeps_no_rank_waiting():
    def one_step(job, step):
        job.count("save", [1] * (step == 5))
        data_parallel(lambda *_: 0.05)(job, step)

    changes, waited = Job(2, {"world": range(2), "save": range(2)}).run(one_step, 60).watch()
    assert changes == [] and waited[1] < 0.1


@pytest.mark.parametrize("other_size", [2, 3])
def test_ranks_of_separate_worlds_do_not_wait_for_each_other(other_size):
    """As when two roles each run a torchrun. Their default groups have one name."""
    tracks = []
    for role, size, pace in (("train", 2, 1), ("serve", other_size, 9)):
        history = History()
        for tick in range(ROUND):
            groups = (GroupCount("0", ((0, size, 1),), pace * tick),)
            history.add(tick * TICK, Counts(steps=pace * tick, groups=groups))
        tracks += [history.track(role, rank, range(ROUND), 0) for rank in range(size)]
    assert not any(each.waiting or each.awaited for each in waits_of(tracks, 0).values())


def test_a_node_that_reads_its_counts_early_is_no_straggler():
    job, early = Job(2).run(data_parallel(lambda *_: 0.02), 60), lambda rank: 0.03 * rank
    assert job.stragglers(early=early) == [{1}]
    assert job.stragglers(early=early, clock_error=0.03) == []


@pytest.mark.parametrize(("slow", "expected"), [(3, [{1}]), (1.15, [])])
@pytest.mark.parametrize(("pace", "seconds"), [(0.03, 60), (0.37, 120), (3, 600)])
def test_with_no_collectives_paces_are_compared(slow, expected, pace, seconds):
    job = Job(3, {}).run(lambda job, _: job.work(lambda rank: pace * (slow if rank == 1 else 1)), seconds)
    assert job.stragglers() == expected


def test_a_straggler_recovers_and_one_that_comes_and_goes_is_reported_ever_more_rarely():
    def one_step(job, step):
        data_parallel(lambda rank, _: 0.25 if rank and job.now[0] % 60 < 40 else 0.05)(job, step)

    changes, _ = Job(2).run(one_step, 1500).watch()
    assert [found for _, found in changes[:3]] == [{1}, set(), {1}] and 40 < changes[1][0] <= 60
    assert len(changes) <= 10


def test_the_offset_of_a_clock_is_narrowed_down_by_the_quickest_ways_there_and_back():
    clock = ClockOffset()
    for asked_at, there, back in ((0, 0.002, 0.5), (5, 0.3, 0.002), (10, 0.2, 0.2)):
        clock.add(asked_at, 100 + asked_at + there, asked_at + there + back)
    assert clock.estimate == pytest.approx(100, abs=0.001) and clock.error_of(100) < 0.003
    assert clock.error_of(100.1) > 0.1
    clock.add(15, 200, 15.002)
    assert clock.estimate == pytest.approx(185, abs=0.002)


def rates(*reports, looks):
    history, found, waiting = History(), [], list(reports)
    for now in looks:
        while waiting and waiting[0][0] <= now:
            history.add(*waiting.pop(0))
        found.append(history.take_rate(now))
    return found


def test_the_rate_of_slow_steps_stands_until_one_is_overdue():
    reports = [(10 * step, Counts(steps=step)) for step in (1, 2, 3)]
    assert rates(*reports, looks=(15, 22, 28, 33, 45, 55)) == [None, 0.1, 0.1, 0.1, 0.1, 0]


def test_a_resume_is_no_burst_of_steps():
    resumed = [
        (at, Counts(steps=steps, step=1000 + steps, start_step=1000)) for at, steps in ((2, 0), (50, 1), (51, 5))
    ]
    assert rates((1, Counts(heartbeats=1)), *resumed, looks=(3, 52)) == [None, 4]
