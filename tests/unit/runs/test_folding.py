"""Which lines are folded on a terminal, and that none is lost or held for long."""

import random

import pytest

from rankwarden.runs.folding import Folding, Lines
from rankwarden.runs.labels import Source, labelled
from rankwarden.runs.log_lines import Piece
from rankwarden.runs.log_text import for_a_terminal

TRACEBACK = 'Traceback (most recent call last):\n  File "job.py", line 3, in <module>\n    step()\nValueError: bad\n'
CHAINED = f"{TRACEBACK}\nDuring handling of the above exception, another exception occurred:\n\n{TRACEBACK}"
WARNING = "/work/job.py:7: UserWarning: slow\n  warn()\n"


class Terminal:
    def __init__(self):
        self.folding, self.now, self.text = Folding(), 0.0, ""

    def _show(self, shown):
        self.text += b"".join(labelled(each.label, each.text) for each in shown).decode()

    def write(self, rank, text, stream="stderr", attempt=0):
        source = Source("r", rank, attempt, stream, b"[r:%d] " % rank)
        self._show(self.folding.add(Lines(source.label, text.encode()), source, self.now))

    def wait(self, seconds):
        end = self.now + seconds
        while (due := self.folding.due) is not None and due <= end:
            self._show(self.folding.tick(due))
        self.now = end
        return self.text


def of(ranks, text):
    return labelled(f"[r:{ranks}] ".encode(), text.encode()).decode()


@pytest.mark.parametrize(
    "text",
    [
        TRACEBACK,
        CHAINED,
        TRACEBACK + "CUDA kernel errors might be reported later\n",
        WARNING,
        "/work/job.py:7: FutureWarning: two\nlines\n  warn()\n",
        "WARNING:root:slow\n",
        "  + Exception Group Traceback (most recent call last):\n  | ExceptionGroup: two\n  +-+---- 1 ----\n",
    ],
)
def test_a_block_is_shown_once_with_its_ranks(text):
    terminal = Terminal()
    for rank in (3, 0, 1, 2, 5):
        terminal.write(rank, text)
    assert terminal.wait(0.25) == of("0-3,5", text)


def test_lines_that_come_one_by_one_with_torchs_prefix():
    terminal = Terminal()
    for line in CHAINED.splitlines(keepends=True):
        for rank in (0, 1):
            terminal.write(rank, f"[rank{rank}]: " * (line != "\n") + line)
    terminal.write(1, "mine\n")
    assert terminal.wait(0.25) == of("0,1", CHAINED) + "[r:1] mine\n"


@pytest.mark.parametrize(
    "form",
    [
        "[rank{0}]:[W1231 07:41:5{0}.12345{0} reducer.cpp:14] Warning: unused\n",
        "[rank{0}]:[W403 07:41:5{0}.12345{0} reducer.cpp:14] Warning: unused\n",
        "[rank{0}]:W1231 07:41:5{0}.123000 90{0} torch/x.py:14] unused\n",
        "2026-12-31 07:41:5{0},12{0} WARNING unused\n",
    ],
)
def test_a_loggers_time_and_pid_are_not_differences(form):
    terminal = Terminal()
    for rank in (0, 1):
        terminal.write(rank, form.format(rank))
    assert terminal.wait(0.25) == of("0,1", form.format(0).removeprefix("[rank0]:"))


@pytest.mark.parametrize(
    "form",
    [
        TRACEBACK.replace("bad", "{}"),
        TRACEBACK + "key {}\n",
        WARNING.replace("slow", "{}"),
        "WARNING at 1:0{}\n",
        "W1024 0.5{}\n",
    ],
)
def test_one_that_differs_is_shown_whole(form):
    terminal = Terminal()
    for rank in range(3):
        terminal.write(rank, form.format(int(rank == 1)))
    assert terminal.wait(0.25) == of("0,2", form.format(0)) + of(1, form.format(1))


def test_other_lines_are_neither_held_nor_folded():
    terminal = Terminal()
    for rank in (0, 1):
        terminal.write(rank, "no Warning here\n")
    assert terminal.text == "[r:0] no Warning here\n[r:1] no Warning here\n"


def test_what_follows_a_warning_stays_behind_it():
    terminal = Terminal()
    for rank in (0, 1):
        terminal.write(rank, WARNING + "next\n")
        terminal.write(rank, "out\n", "stdout")
    assert terminal.wait(0.25) == of("0,1", WARNING) + of(0, "next\nout\n") + of(1, "next\nout\n")


def test_late_ranks_get_one_line():
    terminal = Terminal()
    for rank in range(4):
        terminal.write(rank, WARNING)
        terminal.wait(0.5)
    assert terminal.wait(1) == of(0, WARNING) + "[r:1-3] (the same warning as rank 0 above: UserWarning at job.py:7)\n"


def test_a_late_ranks_line_comes_before_what_it_prints_next():
    terminal = Terminal()
    for rank in (0, 1):
        terminal.write(rank, WARNING)
        terminal.wait(0.3)
    terminal.write(1, "next\n")
    assert terminal.text.endswith("job.py:7)\n[r:1] next\n")


def test_a_flood_behind_a_warning_is_not_held():
    terminal = Terminal()
    terminal.write(0, WARNING)
    terminal.write(1, "x" * 2**20 + "\n")
    assert terminal.text.startswith(of(0, WARNING))


@pytest.mark.parametrize(("rank", "attempt", "pause"), [(0, 0, 1), (1, 1, 1), (1, 0, 100)])
def test_it_is_shown_again_for_the_same_rank_a_new_attempt_or_much_later(rank, attempt, pause):
    terminal = Terminal()
    terminal.write(0, TRACEBACK)
    terminal.wait(pause)
    terminal.write(rank, TRACEBACK, attempt=attempt)
    assert terminal.wait(0.25) == of(0, TRACEBACK) + of(rank, TRACEBACK)


def test_logs_keeps_apart_what_was_printed_hours_apart():
    sources = [Source("r", rank, 0, "stderr", b"[r:%d] " % rank) for rank in range(3)]
    pieces = [Piece(time, WARNING.encode(), source) for time, source in zip((1, 2, 10**10), sources, strict=True)]
    assert b"".join(for_a_terminal(pieces, timestamps=False)).decode() == of("0,1", WARNING) + of(2, WARNING)


def test_a_tracebacks_end_is_awaited_but_not_for_long():
    terminal, (head, _, end) = Terminal(), TRACEBACK.partition("    step")
    terminal.write(0, TRACEBACK)
    terminal.write(1, head)
    terminal.write(2, head)
    terminal.wait(0.3)
    terminal.write(1, "    step" + end)
    assert terminal.wait(0.4) == of("0,1", TRACEBACK) + of(2, head)


@pytest.mark.parametrize("seed", range(30))
def test_every_line_is_shown_for_its_rank_as_often_as_it_was_printed(seed):
    chance, terminal, printed = random.Random(seed), Terminal(), []
    for _ in range(60):
        rank, lines = chance.randrange(2), chance.choice([CHAINED, WARNING, "a\nb\n"]).splitlines(keepends=True)
        lines = lines[: chance.choice([2, 99])]
        terminal.write(rank, "".join(lines), chance.choice(["stdout", "stderr"]))
        printed += [(str(rank), line) for line in lines]
    parts = [line.removeprefix("[r:").split("] ", 1) for line in terminal.wait(0.7).splitlines(keepends=True)]
    assert sorted((rank, text) for ranks, text in parts for rank in ranks.split(",")) == sorted(printed)
