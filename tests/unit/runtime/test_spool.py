"""The supervisor's side of a process's spool."""

import os

from rankwarden.runtime.processes.spool import Spool


def test_it_gives_whole_lines_once_and_frees_what_has_been_read():
    descriptor = os.memfd_create("spool")
    spool, lines = Spool(descriptor), [b"%0100d" % number for number in range(50_000)]
    os.write(descriptor, b"".join(b"\n%s\n" % line for line in lines) + b"\nunfin")
    assert list(spool.lines(spool.size)) == lines
    assert os.fstat(descriptor).st_blocks * 512 <= 2**20
    os.write(descriptor, b"ished\n")
    assert list(spool.lines(spool.size)) == [b"unfinished"]
    spool.close()
