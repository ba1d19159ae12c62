"""What the report says of a job's health."""

import math
import random

import pytest

from made_up_job import MIB, MadeUpJob
from rankwarden.core.health.thinning import thinned
from rankwarden.core.records import journal as j

TIMES = range(5, 1000, 5)


def sampled(ranks=4, **measures):
    return MadeUpJob(ranks).attempt(0, 1000).finish(1000).sample(TIMES, **measures)


def texts(report):
    return [each["text"] for each in report["findings"]]


@pytest.mark.parametrize(
    "mib",
    [
        lambda at: 1000 + random.Random(at).uniform(0, 800),
        lambda at: min(at, 150) * 20,
        lambda at: 1000 + 2000 * (at > 500),
        lambda at: 1000 + 2000 * (1 - math.exp(-at / 200)),
        lambda at: 1000 + at % 170 * 10,
        lambda at: 10_000 + at / 2,
        lambda at: 10 + at / 50,
    ],
    ids=["noise", "start-up", "one jump", "a cache fills", "freed each epoch", "a small share", "a few MiB"],
)
def test_memory_that_does_not_leak_is_not_called_a_leak(mib):
    report = sampled(memory=lambda rank, at: int(mib(at) * MIB)).report()
    assert (report["condition"], report["summary"]) == ("healthy", "Yes. It completed, and nothing stood out.")


@pytest.mark.parametrize("measure", ["memory", "gpu_memory"])
def test_a_leak_is_found_under_noise_and_across_restarts(measure):
    def leaking(rank, at):
        return int((1000 + (rank == 2) * (at % 500) + random.Random(at).uniform(0, 100)) * MIB)

    job = MadeUpJob(4).attempt(0, 500).attempt(500, 1000).finish(1000).sample(TIMES, **{measure: leaking})
    (finding,) = job.report()["findings"]
    assert (finding["kind"], finding["processes"]) == (f"growing_{measure}", [{"role": "default", "rank": 2}])


def test_a_leak_in_every_rank_is_one_finding():
    assert texts(sampled(20, memory=lambda rank, at: (100 + at + rank * at // 19) * MIB).report()) == [
        "The memory of all 20 ranks grew steadily, which may be a leak: "
        "from 510 MiB to 2.0 GiB in 13 min 10 s for rank 19."
    ]


def test_an_attempt_that_ended_while_it_loaded_did_not_leak():
    job = MadeUpJob().attempt(0, 200, steps=None).attempt(200, 1000).finish(1000)
    job.sample(TIMES, step=lambda rank, at: at if at > 400 else None, memory=lambda rank, at: min(at, 200) * 20 * MIB)
    assert texts(job.report()) == []


def test_a_long_evaluation_at_the_end_hides_no_leak():
    job = sampled(step=lambda rank, at: min(at, 600), memory=lambda rank, at: (500 + min(at, 600)) * MIB)
    assert [each["kind"] for each in job.report()["findings"]] == ["growing_memory"]


def test_reading_through_a_mapped_data_set_is_no_leak():
    assert texts(sampled(memory=lambda rank, at: (500 + at) * MIB, allocated=400 * MIB).report()) == []


def test_an_elastic_job_is_compared_only_at_one_size():
    job = MadeUpJob(2).attempt(0, 700).sample(range(5, 700, 5), rate=4)
    job.ranks = 3
    assert texts(job.attempt(700, 1000).sample(range(705, 1000, 5), rate=2.5).finish(1000).report()) == []


@pytest.mark.parametrize(("slow_for", "findings"), [(900, 0), (20_000, 1)])
def test_the_last_minutes_of_a_long_job_count_for_no_more_than_their_time(slow_for, findings):
    """They keep all their samples. The job ends with ten minutes of saving."""
    end = 50_000
    job = MadeUpJob(1).attempt(0, end + 600).finish(end + 600)
    job.sample(range(5, end + 600, 5), rate=lambda rank, at: 4 if at < end - slow_for else 2 * (at < end))
    job.health = thinned(job.health, 720)
    assert len(texts(job.report())) == findings


def test_a_rank_that_steps_slowly_is_named():
    report = sampled(2, rate=lambda rank, at: 1 if rank else 4).report()
    assert texts(report) == ["The step rate of rank 1 was 25% of the usual one."]
    assert report["summary"] == "Not entirely. It completed, with a slow rank."


def test_a_straggler_is_named_once_with_all_its_time():
    job = sampled().add(100, j.Straggler("default", 3, 0, "here", "", 0.5))
    job.add(400, j.StragglerRecovered("default", 3, 0, "here", ""))
    assert texts(job.report()) == ["The other ranks were kept waiting by rank 3, for at least 5 min. That has ended."]
    job.add(700, j.Straggler("default", 3, 0, "here", "", 0.5))
    assert texts(job.report()) == ["The other ranks were kept waiting by rank 3, for at least 10 min."]


def test_a_falling_rate_is_found_and_pauses_are_not_taken_for_one():
    assert texts(sampled(rate=lambda rank, at: 4 if at < 600 else 2).report()) == [
        "The step rate fell from 4 to 2 a second."
    ]
    assert texts(sampled(rate=lambda rank, at: 4 if at < 800 else 0).report()) == []


def test_failures_name_a_rank_that_caused_most_of_them():
    job = MadeUpJob(4)
    for number, culprit in enumerate([3, 1, 3, None]):
        job.attempt(10 * number, 10 * number + 10, (5 * number, 5 * number + 7), culprit)
    assert texts(job.finish(40).report()) == [
        "3 attempts failed (exit: 3), which cost 6 steps. In 2 of them the culprit was rank 3."
    ]


def test_a_job_that_has_not_ended_is_judged_as_it_is_now():
    def judged(job, now=100):
        report = job.report(now)
        return report["condition"], report["summary"]

    assert judged(MadeUpJob())[0] == judged(MadeUpJob().attempt(0, steps=None))[0] == "unknown"
    job = MadeUpJob().attempt(0)
    assert judged(job) == ("healthy", "Yes. It is running, and nothing stands out.")
    assert judged(job, now=None)[0] == "unhealthy"
    assert judged(job.add(10, j.LogsUnwritable("full")))[1] == "Not entirely. It is running, with 1 open warning."
    job.add(70, j.GroupStill(None, 30, 1, None, [], end_is_recorded=True))
    assert judged(job) == ("unhealthy", "No. It has made no progress for 1 min.")
