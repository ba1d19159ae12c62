"""`logs` on folders that the real writer made at set times, compared with what was written."""

import fcntl
import itertools
import json
import os
import random
import resource
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvloop
from click.testing import CliRunner

from rankwarden.commands.logs import logs
from rankwarden.runs import time_index
from rankwarden.runs.known_jobs import find
from rankwarden.runs.log_part import LogPart, OpenParts
from rankwarden.runs.logs import Query, read_logs
from rankwarden.runtime.output import times
from rankwarden.runtime.output.logfile import Disk, LogFile
from rankwarden.system import linux
from rankwarden.system.threads import Threads

START = 1_700_000_000


class Folder:
    """A run folder. Each thing that happens in it takes a second."""

    def __init__(self, path, monkeypatch, ranks, nodes=1, max_size=2**26):
        self.path, self.now = path, START
        self._ranks, self._nodes, self._max_size = ranks, nodes, max_size
        #: Each whole line: its time, its process as (attempt, is a rank, rank), its stream and its text.
        self.lines = []
        self._files, self._unfinished = {}, {}
        monkeypatch.setenv("XDG_STATE_HOME", str(path / "state"))
        monkeypatch.setenv("TMPDIR", str(path))
        monkeypatch.setattr(time_index, "now", lambda: round(self.now * 10**6))
        self._loop = uvloop.new_event_loop()
        self.disk = self._loop.run_until_complete(self._make_disk())
        roles = [{"name": "train", "kind": "rank", "count": ranks}, {"name": "sink", "kind": "sink", "count": 1}]
        job = {"name": "job", "host": "a", "run_dir": "", "supervisor_pid": 1, "max_restarts": 0}
        job |= {"roles": [each | {"command": []} for each in roles], "cluster": "a:1/x" if nodes > 1 else None}
        for node in range(nodes):
            self.node(node).mkdir(exist_ok=True)
            self._record(node, "job_started", id=f"job-{node}", **job)

    async def _make_disk(self):
        self._loop.set_default_executor(Threads())
        return Disk(on_error=print)

    def node(self, number):
        return self.path / f"node-{number}" if number else self.path

    def _record(self, node, event, /, **fields):
        with open(self.node(node) / "events.jsonl", "a") as journal:
            print(json.dumps({"event": event, **fields, "time": self.now}), file=journal)

    def begin(self, attempt):
        self.end(lambda process: process[1])
        self.now += 1
        for node in range(self._nodes):
            if self._nodes > 1:
                self._record(node, "nodes_agreed", job="job", attempt=attempt, node=node, hosts=["a"] * self._nodes)
            self._record(node, "attempt_started", attempt=attempt, ports={})
            started = [("sink", "sink", 0, 0)] * (attempt == node == 0)
            started += [("train", "rank", index, node * self._ranks + index) for index in range(self._ranks)][::-1]
            for role, kind, index, rank in started:
                name = {"role": role, "rank": rank, "index": index, "pid": 1}
                self._record(node, "process_started", **name, kind=kind, attempt=attempt, start="cold")

    def log(self, process, stream="stdout"):
        attempt, is_rank, rank = process
        node, index = divmod(rank, self._ranks)
        return self.node(node) / f"logs/{'train' if is_rank else 'sink'}/attempt_{attempt}/{index}/{stream}.log"

    def write(self, process, data, stream="stdout", after=1):
        self.now += after
        if (key := (process, stream)) not in self._files:
            self._files[key] = LogFile(self.disk, self.log(*key), self._max_size, backups=40, timed=True)
        self._files[key].offer(data)
        *whole, rest = (self._unfinished.pop(key, (0, b""))[1] + data).split(b"\n")
        self.lines += [(self.now, *key, line) for line in whole]
        self._unfinished[key] = self.now, rest

    def end(self, chosen=lambda process: True):
        for key in [each for each in self._files if chosen(each[0])]:
            self._files.pop(key).close()
            moment, rest = self._unfinished.pop(key)
            self.lines += [(moment, *key, rest)] * bool(rest)
        self.flush()

    def flush(self):
        self._loop.run_until_complete(self.disk.writer.flush())

    def call(self, *words, path=None):
        return CliRunner().invoke(logs, [str(path or self.path), *map(str, words)], catch_exceptions=False)

    def printed(self, *words):
        return self.call(*words).stdout_bytes


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def make(name="run", **options):
        (tmp_path / name).mkdir()
        return Folder(tmp_path / name, monkeypatch, **options)

    return make


def stamp(moment):
    return datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds").encode() + b" "


def expected(lines, now, merged, timestamps, tail, since, rank, attempt):
    lines = sorted(lines, key=lambda line: line[0])
    lines = [line for line in lines if rank is None or line[1][1:] == (True, rank)]
    lines = [line for line in lines if attempt in (None, line[1][0]) and (since is None or line[0] >= now - since)]
    lines = lines[max(0, len(lines) - tail) :] if tail is not None else lines
    if not merged:
        is_plain = (timestamps, tail, since) == (False, None, None)
        lines.sort(key=lambda line: (line[1], is_plain and line[2] == "stderr"))
    return b"".join(
        stamp(moment) * timestamps
        + b"[%s:%d] " % ((b"sink", b"train")[is_rank], number) * (rank is None)
        + text
        + b"\n"
        for moment, (_, is_rank, number), _, text in lines
    )


@pytest.mark.parametrize(("seed", "nodes", "max_size"), [(0, 1, 2**20), (1, 1, 40), (2, 2, 40)])
def test_every_combination_of_options(folder, seed, nodes, max_size):
    chance, job = random.Random(seed), folder(ranks=12 // nodes, nodes=nodes, max_size=max_size)
    for attempt in range(3):
        job.begin(attempt)
        for _ in range(90):
            process = chance.choice([(0, False, 0), *((attempt, True, rank) for rank in (0, 9, 10))])
            words = chance.choices([b"\n", b"\n", b"\xff", b"\r50%", b"%d" % job.now], k=chance.randint(1, 6))
            job.write(process, b"".join(words), chance.choice(["stdout", "stderr"]))
    job.end()
    names = ("merged", "timestamps", "tail", "since", "rank", "attempt")
    choices = [[False, True], [False, True], [None, 0, 7, 150], [None, 20, 120], [None, 10], [None, 1]]
    for values in list(itertools.product(*choices))[seed::5]:
        given = [(name, value) for name, value in zip(names, values, strict=True) if value is not None]
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given if value is not False]
        assert job.printed(*words) == expected(job.lines, job.now, *values), words


def test_a_nodes_own_folder_gives_only_that_node(folder):
    (job := folder(ranks=1, nodes=2)).begin(0)
    for rank in (0, 1):
        job.write((0, True, rank), b"from %d\n" % rank)
    job.end()
    assert job.printed("--role=train") == b"[train:0] from 0\n[train:1] from 1\n"
    assert job.call("--role=train", path=job.node(1)).stdout == "from 1\n"


def two_ranks_in_turn(job):
    job.begin(0)
    for number in range(6):
        job.write((0, True, number % 2), b"%d\n" % number)
    job.end()
    return [Path(time_index.index_of(str(job.log((0, True, rank))))) for rank in (0, 1)]


def test_a_folder_with_no_times_is_ordered_by_when_its_logs_changed(folder):
    for index in two_ranks_in_turn(job := folder(ranks=2)):
        index.unlink()
    for rank, age in ((0, 10), (1, 100)):
        os.utime(job.log((0, True, rank)), (0, job.now - age))
    merged = job.call("--merged", "--timestamps")
    assert [line.split()[::2] for line in merged.stdout.splitlines()] == [["unknown", text] for text in "135024"]
    assert merged.stderr.count("no time") == 1
    assert job.printed("--tail=1") == b"[train:0] 4\n"
    assert job.printed("--since=50") == b"[train:0] 0\n[train:0] 2\n[train:0] 4\n"


@pytest.mark.parametrize("rest", [b"", b"\x09\0\0\0\0", bytes(4096), b"\xff" * 32, b"\x7f" * 16])
def test_a_torn_index_loses_only_the_times_that_it_lacks(folder, rest):
    index, _ = two_ranks_in_turn(job := folder(ranks=2))
    index.write_bytes(index.read_bytes()[:32] + rest)
    lines = job.printed("--rank=0", "--timestamps").splitlines()
    assert lines[:2] == [stamp(START + 2) + b"0", stamp(START + 4) + b"2"]
    assert lines[2].split() == [b"unknown", b"4"]
    assert job.printed("--rank=0", "--since=4") == b"2\n4\n"
    assert job.printed("--rank=0", "--tail=2") == b"2\n4\n"


def test_a_process_that_goes_on_in_a_log_mends_its_torn_index(folder):
    index, _ = two_ranks_in_turn(job := folder(ranks=2))
    index.write_bytes(index.read_bytes()[:37])
    job.write((0, True, 0), b"6\n")
    job.end()
    stamps = [line.split()[0] + b" " for line in job.printed("--rank=0", "--timestamps").splitlines()]
    assert stamps == [stamp(START + 2), stamp(START + 4), b"unknown ", stamp(job.now)]


def test_lines_that_waited_for_a_full_disk_keep_their_times(folder):
    (job := folder(ranks=1)).begin(0)
    (log := job.log((0, True, 0))).parent.mkdir(parents=True)
    log.symlink_to("/dev/full")
    for _ in range(300):
        job.write((0, True, 0), b"x\n")
    job.end()
    log.unlink()
    job.disk.retry()
    job.flush()
    stamps = [line.split()[0] + b" " for line in job.printed("--rank=0", "--timestamps").splitlines()]
    assert stamps == [stamp(line[0]) for line in job.lines[:256]] + [b"unknown "] * 44


def test_an_index_does_not_grow_while_its_log_takes_nothing(tmp_path):
    index = times.IndexWriter(str(tmp_path / "index"), 100, set())
    for start, end in [(0, 5), *[(5, 9)] * 10]:
        index.note(start, end, 1)
    index.close()
    assert list(time_index.ENTRY.iter_unpack((tmp_path / "index").read_bytes())) == [(5, 1), (9, 1)]


def test_an_index_that_cannot_be_written_costs_only_times(folder):
    (job := folder(ranks=1)).begin(0)
    (index := Path(time_index.index_of(str(job.log((0, True, 0)))))).parent.mkdir(parents=True)
    index.symlink_to("/dev/full")
    job.write((0, True, 0), b"first\n")
    job.flush()
    index.unlink()
    job.write((0, True, 0), b"second\n")
    job.end()
    assert job.printed("--rank=0", "-t").split() == [b"unknown", b"first", stamp(job.now).strip(), b"second"]


def test_an_index_stays_small_and_right_to_a_second(folder, monkeypatch):
    monkeypatch.setattr(times, "_FREE_SIZE", 160)
    (job := folder(ranks=1)).begin(0)
    for _ in range(2000):
        job.write((0, True, 0), b"abc\n", after=0.01)
    job.end()
    assert os.path.getsize(time_index.index_of(str(job.log((0, True, 0))))) < 8000 / 5
    shown = [datetime.fromisoformat(line.split()[0]) for line in job.call("-t").stdout.splitlines()]
    assert all(abs(line[0] - each.timestamp()) <= 1.01 for line, each in zip(job.lines, shown, strict=True))


def test_a_flood_shares_entries_and_the_line_after_it_has_its_own_time(folder):
    (job := folder(ranks=1)).begin(0)
    for _ in range(20):
        job.write((0, True, 0), b"x" * 20_000 + b"\n", after=0.001)
    job.flush()
    part = LogPart(log := str(job.log((0, True, 0))), 0, OpenParts())
    assert os.path.getsize(time_index.index_of(log)) <= 3 * time_index.ENTRY.size
    size, flooded = part.size(), part.time_at(part.size() - 1)[1]
    job.write((0, True, 0), b"later\n")
    job.end()
    assert (part.time_at(size)[1], part.time_at(size - 1)[1]) == (time_index.now(), flooded)
    part.close()


def test_times_do_not_go_back_with_the_clock(folder):
    (job := folder(ranks=1)).begin(0)
    for after in (10, -5, 10):
        job.write((0, True, 0), b"x\n", after=after)
    job.end()
    assert job.printed("--rank=0", "-t") == b"".join(stamp(START + each) + b"x\n" for each in (11, 11, 16))


def test_a_file_is_never_read_with_another_ones_index(folder, monkeypatch):
    (job := folder(ranks=1, max_size=2)).begin(0)
    log, rename, seen = str(job.log((0, True, 0))), os.rename, []

    def rename_and_look(*names):
        rename(*names)
        for age in range(5):
            if os.path.exists(f"{log}.{age}" if age else log):
                part = LogPart(log, age, OpenParts())
                seen.append((int(part.read(0, 2)), part.time_at(0)[1] // 10**6 - START - 2))
                part.close()

    monkeypatch.setattr(os, "rename", rename_and_look)
    for number in range(4):
        job.write((0, True, 0), b"%d\n" % number)
    job.end()
    assert set(seen) == {(0, 0), (1, 1), (2, 2)}


def bytes_read_by(work):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    work()
    return so_far() - before


@pytest.mark.parametrize("option", ["--tail=5", "--since=5"])
def test_the_end_of_a_large_log_is_found_without_reading_the_rest(folder, option):
    (job := folder(ranks=1)).begin(0)
    for _ in range(4000):
        job.write((0, True, 0), b"x" * 999 + b"\n")
    job.end()
    assert job.printed(option).count(b"\n") in (5, 6)
    assert bytes_read_by(lambda: job.printed(option)) < 100_000


def test_the_last_lines_cost_no_more_after_many_attempts(folder, monkeypatch):
    def cost(attempts):
        job = folder(str(attempts), ranks=2)
        for attempt in range(attempts):
            job.begin(attempt)
            job.write((attempt, True, 0), b"%d\n" % attempt)
        job.end()
        assert job.printed("--rank=0", "--tail=2") == b"%d\n%d\n" % (attempts - 2, attempts - 1)
        listed = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", lambda path, real=os.listdir: listed.append(path) or real(path))
            size = bytes_read_by(lambda: job.printed("--tail=2"))
        return len(listed), size

    (young_folders, young_bytes), (old_folders, old_bytes) = cost(100), cost(1000)
    assert old_folders == young_folders
    # Each doubling of the journal adds a step to its searches.
    assert old_bytes < 4 * young_bytes


def test_more_logs_than_files_may_be_open(folder, monkeypatch):
    (job := folder(ranks=60)).begin(0)
    for number in range(180):
        job.write((0, True, number % 60), b"%d" % number + b"." * 3000 + b"\n")
    job.end()
    monkeypatch.setattr(linux, "raise_file_limit", lambda: None)
    monkeypatch.setattr("rankwarden.runs.log_lines._MEMORY_FOR_CHUNKS", 0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    try:
        printed = job.printed("--merged", "--tail=170")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert printed == expected(job.lines, job.now, True, False, 170, None, None, None)


def following(job, monkeypatch, **query):
    """Each step gives the lines up to the next wait."""
    clock = SimpleNamespace(sleep=lambda _: None, monotonic=itertools.count(step=10).__next__)
    monkeypatch.setattr("rankwarden.runs.logs.time", clock)
    pieces = read_logs(find(str(job.path)), Query(follow=True, **query))
    return lambda: b"".join(each.source.label + each.text for each in itertools.takewhile(bool, pieces))


@pytest.mark.parametrize("start", [{"tail": 1}, {"since": (START + 3) * 10**6}])
def test_following_from_near_the_end_through_a_restart_on_two_nodes(folder, monkeypatch, start):
    (job := folder(ranks=1, nodes=2, max_size=8)).begin(0)
    for rank, text in ((0, b"old\n"), (1, b"last\n"), (0, b"half")):
        job.write((0, True, rank), text)
    job.flush()
    locks = [open(job.node(node) / ".rankwarden.lock", "w") for node in (0, 1)]  # noqa: SIM115
    for lock in locks:
        fcntl.flock(lock, fcntl.LOCK_EX)
    step = following(job, monkeypatch, merged=True, **start)
    assert step() == b"[train:1] last\n"
    job.write((0, True, 1), b"one\ncut")
    job.write((0, True, 0), b" done\n")
    job.begin(1)
    job.write((1, True, 0), b"again\n")
    job.flush()
    assert step() == b"[train:1] one\n[train:1] cut\n[train:0] half done\n[train:0] again\n"
    locks[0].close()
    assert step() == b""
    job.write((1, True, 1), b"alone")
    job.end()
    locks[1].close()
    assert step() == b"[train:1] alone\n"


def test_bad_values_are_named(folder):
    job = folder(ranks=1)
    assert "--tail" in job.call("--tail=-1").stderr
    with pytest.raises(Exception, match="--since: expected a duration"):
        job.call("--since=yesterday")
