"""Following a log, with the writer's and the reader's system calls interleaved in set orders."""

import os
import random

import pytest

from rankwarden.runs.log_lines import LogLines
from rankwarden.runs.log_part import OpenParts


@pytest.fixture(params=["kept open", "closed between reads"])
def reader(request):
    def of(path):
        lines = LogLines(path, None, open_parts := OpenParts())

        def read(to_the_end):
            text = b"".join(piece.text for piece in lines.untimed(to_the_end))
            if request.param != "kept open":
                open_parts.close()
            return text

        return read

    return of


def writing(path, files, backups):
    """Rotates as `LogFile` does, and stops after each change."""
    names = [f"{path}", *(f"{path}.{age}" for age in range(1, backups + 1))]
    for number in range(files):
        for half in "ab":
            with open(path, "a") as log:
                log.write(f"{number}{half}\n")
            yield
        if os.access(names[-1], os.F_OK):
            os.unlink(names[-1])
            yield
        for age in reversed(range(backups)):
            if os.access(names[age], os.F_OK):
                os.rename(names[age], names[age + 1])
                yield


def lines(files):
    return "".join(f"{number}a\n{number}b\n" for number in range(files)).encode()


@pytest.mark.parametrize("every", range(1, 12))
def test_a_reader_that_looks_in_the_middle_of_a_rotation_misses_nothing(tmp_path, reader, every):
    read, seen = reader(tmp_path / "log"), b""
    for count, _ in enumerate(writing(tmp_path / "log", 12, backups=6), 1):
        if count % every == 0:
            seen += read(to_the_end=False)
    assert seen + read(to_the_end=True) == lines(12)


@pytest.mark.parametrize("seed", range(40))
def test_nor_does_one_that_is_overtaken_while_it_looks(tmp_path, reader, monkeypatch, seed):
    chance, writer = random.Random(seed), writing(tmp_path / "log", 12, backups=12)

    def overtaken(call):
        def late(*arguments, **keywords):
            for _ in range(chance.choice([0, 0, 0, 1, 2, 9])):
                next(writer, None)
            return call(*arguments, **keywords)

        return late

    read, seen = reader(tmp_path / "log"), b""
    with monkeypatch.context() as patch:
        for name in ("stat", "fstat", "listdir"):
            patch.setattr(os, name, overtaken(getattr(os, name)))
        for _ in writer:
            seen += read(to_the_end=False)
    assert seen + read(to_the_end=True) == lines(12)


def test_a_new_file_that_could_reuse_the_inode_is_read_from_its_start(tmp_path, reader):
    log = tmp_path / "log"
    read, seen = reader(log), b""
    for text in ("one\n", "two\n", "three\n"):
        log.unlink(missing_ok=True)
        log.write_text(text)
        seen += read(to_the_end=text == "three\n")
    assert seen == b"one\ntwo\nthree\n"
