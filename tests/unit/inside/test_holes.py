"""Filling the gaps between the template's objects takes no more memory."""

import os
import subprocess
import sys

import pytest

from rankwarden.inside.warm import holes

GROWTH = """
import runpy, sys
fill = runpy.run_path(sys.argv[1])["fill"]
def pages():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1])
before = pages()
fill()
print(pages() - before)
"""


@pytest.mark.parametrize("setting", [{}, {"PYTHONMALLOC": "malloc"}, {"PYTHONDEVMODE": "1"}], ids=str)
def test_it_takes_no_memory_with_any_allocator(setting):
    pages = subprocess.check_output([sys.executable, "-S", "-c", GROWTH, holes.__file__], env=os.environ | setting)
    assert int(pages) * os.sysconf("SC_PAGE_SIZE") < 4 * 2**20
