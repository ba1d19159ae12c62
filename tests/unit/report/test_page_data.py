"""What the report's page is given to draw. `tests/system/test_report_page.py` opens it in a browser."""

from rich.console import Console

from made_up_job import MIB, MadeUpJob
from rankwarden.report.page import page, processes, series
from rankwarden.report.terminal_report import account


def test_nodes_that_sample_at_different_moments_have_whole_lines_that_break_at_a_restart():
    job = MadeUpJob().attempt(0, 20, culprit=0).attempt(20, 40).finish(40)
    job.sample([5, 15, 25, 35], ranks=[0], memory=lambda rank, at: at * MIB).sample([7, 17, 27], node=1, ranks=[1])
    plots = series.plots(job.report())
    assert plots["times"] == [5, 7, 15, 17, 20, 25, 27, 35] and list(plots["lines"]) == ["rate", "memory"]
    assert plots["lines"]["memory"][0] == [5, 7, 15, None, None, 25, 27, 35]


def test_among_many_restarts_only_a_long_one_breaks_the_lines():
    job = MadeUpJob()
    for start in [*range(0, 1000, 10), *range(2000, 3000, 10)]:
        job.attempt(start, start + 10, culprit=0).sample([start + 5])
    assert series.plots(job.finish(3000).report())["lines"]["rate"][0] == [*[2] * 100, None, *[2] * 100]


def test_the_plot_of_the_step_goes_back_where_steps_were_lost():
    job = MadeUpJob().attempt(0, 21, (0, 18), culprit=0).attempt(21, 40, (10, 27)).finish(40).sample([10], step=8)
    progress = series.plots(job.report())["progress"]
    assert progress == {"times": [2, 10, 20, 20, 23, 40, 40], "steps": [0, 8, 18, None, 10, 27, None]}


def test_the_page_does_not_grow_with_samples_processes_or_tracebacks(monkeypatch):
    def size(scale):
        job = MadeUpJob(ranks=50 * scale)
        for start in range(0, 2000, 100):
            job.attempt(start, start + 100, culprit=1, traceback="x" * 100_000 * (scale if start < 1900 else 1))
        return len(page(job.finish(2000).sample(range(5, 2000, 24 // scale)).timeline(), running=False))

    monkeypatch.setattr(processes, "_MOST_PROCESSES", 500)
    monkeypatch.setattr(series, "_VALUES", 3000)
    assert size(4) < 1.12 * size(1)


def test_the_terminal_shows_the_two_ends_of_many_attempts():
    job = MadeUpJob()
    for start in range(0, 1000, 10):
        job.attempt(start, start + 10, culprit=1)
    assert len(Console(width=200).render_lines(account(job.timeline(), running=False))) < 40


def test_attempts_that_are_drawn_as_a_whole_keep_their_culprit(monkeypatch):
    monkeypatch.setattr(processes, "_MOST_PROCESSES", 12)
    job = MadeUpJob(ranks=4)
    for start in range(0, 50, 10):
        job.attempt(start, start + 10, culprit=3)
    timeline = job.timeline()
    drawn = processes.drawn_processes(timeline.lives, timeline.attempts)
    lives = [dict(zip(drawn["columns"], row, strict=True)) for row in drawn["processes"]]
    assert drawn["outlined"] == [1, 2] and len(lives) == 14
    assert [life["rank"] for life in lives if life["attempt"] in (1, 2)] == [3, 3]
